"""Stands in for QPyTorch in a child process, which inherits the path but not `sys.modules`."""

import sys

import narrowcast.qtorch

del sys.modules[__name__]
narrowcast.qtorch.install()
