"""How a model runs, as opposed to what it computes."""

import dataclasses

from jaxllm.parallel.tensor_parallel import ONE_DEVICE, TensorParallel
from pallas_kernels.backends import Backend


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """A static value that goes with a model through its layers.

    Attributes:
        backend: Serves the matmuls where that is faster. It is never `"auto"`. `forward` and
            `score` use XLA, unless they are batch-invariant.
        parallel: How the weights are sharded.
        remat: The backward pass runs each layer again, instead of keeping what it computed.
        only_logits: The caller promises not to read the last layer's hidden states. That layer's
            MLP, and its plain attention, then leave out the tokens whose logits are not wanted.
        gradient_backend: Serves the experts and the head's scores, whose kernels have gradients.
            Without it the experts have `backend`, and the scores come from XLA.
    """

    backend: Backend = "xla"
    parallel: TensorParallel = ONE_DEVICE
    remat: bool = False
    only_logits: bool = False
    gradient_backend: Backend | None = None
