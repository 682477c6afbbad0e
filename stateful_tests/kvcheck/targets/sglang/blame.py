"""Tells an exception of SGLang's, which is a finding, from one of the adapter's."""

from kvcheck.targets.loading.blame import Blame
from kvcheck.targets.sglang import PROJECT

blamed = Blame(PROJECT, ("kvcheck.targets.sglang.kernels.", "kvcheck.targets.sglang.stand_ins."))
