"""Imports a release and constructs its objects, for the scripts that then call it directly."""

import sys

from kvcheck.targets.sglang import loader, source
from kvcheck.targets.sglang.allocators import Allocators
from kvcheck.targets.sglang.cache.scene import Scene

release = loader.load(source.locate(sys.argv[1]))
scene = Scene(release, Allocators(release, "cpu"), "cpu")
common = release.module("srt.mem_cache.common")
EvictParams = release.module("srt.mem_cache.base_prefix_cache").EvictParams
