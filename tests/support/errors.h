#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>

#include "narrowcast/error.h"

namespace narrowcast::testing {

inline ::testing::AssertionResult mentions(const std::string& text,
                                           std::initializer_list<std::string> parts) {
  for (const std::string& part : parts) {
    if (text.find(part) == std::string::npos) {
      return ::testing::AssertionFailure() << "\"" << part << "\" is not in: " << text;
    }
  }
  return ::testing::AssertionSuccess();
}

// Whether `action` throws an `Exception` whose message holds every one of `parts`.
template <class Exception = InvalidArgument>
::testing::AssertionResult refuses(const std::function<void()>& action,
                                   std::initializer_list<std::string> parts) {
  try {
    action();
  } catch (const Exception& error) {
    return mentions(error.what(), parts);
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace narrowcast::testing

#define EXPECT_REFUSED(statement, ...) \
  EXPECT_TRUE(::narrowcast::testing::refuses([&] { statement; }, {__VA_ARGS__}))
