"""How a model runs, as opposed to what it computes."""

import dataclasses

from jaxllm.parallel.tensor_parallel import ONE_DEVICE, TensorParallel
from pallas_kernels.backends import Backend


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """A static value that goes with a model through its layers.

    Attributes:
        backend: Serves the matmuls where that is faster. It is never `"auto"`. Only XLA has
            gradients.
        parallel: How the weights are sharded.
        remat: The backward pass runs each layer again, instead of keeping what it computed.
        only_logits: The caller promises not to read the last layer's hidden states. That layer's
            MLP then leaves out the tokens whose logits are not wanted.
        experts_backend: If it is not `backend`. Their kernels do have gradients.
    """

    backend: Backend = "xla"
    parallel: TensorParallel = ONE_DEVICE
    remat: bool = False
    only_logits: bool = False
    experts_backend: Backend | None = None
