"""Buffers that one warpgroup fills for others to read."""

from typing import NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic.pages import Ref, Scalar, rem


class Ring(NamedTuple):
    """Buffers used in rotation. Fill number n goes to buffer n % stages."""

    buffers: Ref
    ready: Ref
    free: Ref

    def stage(self, fill: Scalar) -> Scalar:
        return rem(fill, self.buffers.shape[0])

    def claim(self, fill: Scalar) -> tuple[Ref, Ref]:
        """The producer's side: waits until the buffer is free, and returns it with its barrier."""
        stage = self.stage(fill)
        pl.when(fill >= self.buffers.shape[0])(lambda: plgpu.barrier_wait(self.free.at[stage]))
        return self.buffers.at[stage], self.ready.at[stage]

    def drain(self, fills: Scalar) -> None:
        """Observes the last releases: a barrier may not end with a completion unobserved."""
        for extra in range(self.buffers.shape[0]):
            self.claim(fills + extra)

    def buffer(self, fill: Scalar) -> Ref:
        return self.buffers.at[self.stage(fill)]

    def acquire(self, fill: Scalar) -> Ref:
        plgpu.barrier_wait(self.ready.at[self.stage(fill)])
        return self.buffer(fill)

    def release(self, fill: Scalar) -> None:
        plgpu.barrier_arrive(self.free.at[self.stage(fill)])
