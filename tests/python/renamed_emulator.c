/* The emulated plug-in in the file EMULATED, with devices of the kind KIND. */
#include <dlfcn.h>

#include "narrowcast/plugin.h"

static nc_plugin plugin;
static nc_device_table table;
static nc_provider provider;
static const nc_provider* providers = &provider;
static nc_error ignored;

const nc_plugin* narrowcast_plugin(nc_error* error) {
  const nc_plugin* (*entry)(nc_error*) = dlsym(dlopen(EMULATED, RTLD_NOW), "narrowcast_plugin");
  plugin = *entry(error);
  table = *plugin.devices;
  provider = *plugin.providers[0];
  plugin.name = table.kind = provider.device_kind = KIND;
  plugin.devices = &table;
  plugin.providers = &providers;
  return &plugin;
}

/* What an array library would do. Null, or not 0, is a failure. */
void* allocate(int device, size_t bytes) {
  void* memory = NULL;
  table.allocate(device, bytes, &memory, &ignored);
  return memory;
}

nc_stream create_stream(int device) {
  nc_stream stream = NULL;
  table.stream_create(device, &stream, &ignored);
  return stream;
}

int start_upload(int device, nc_stream stream, void* to, const void* from, size_t bytes) {
  return table.copy(device, stream, to, from, bytes, NC_HOST_TO_DEVICE, &ignored);
}

int download(int device, nc_stream stream, void* to, const void* from, size_t bytes) {
  return table.copy(device, stream, to, from, bytes, NC_DEVICE_TO_HOST, &ignored) ||
         table.stream_synchronize(device, stream, &ignored);
}
