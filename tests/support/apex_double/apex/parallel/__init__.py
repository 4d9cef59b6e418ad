import torch
import torch.distributed as dist
from torch import nn


class DistributedDataParallel(nn.Module):
    """Broadcasts no buffers, passes over bf16, and flattens whichever gradients this process happens to have."""

    def __init__(self, module, delay_allreduce=False, gradient_average=True):
        super().__init__()
        assert delay_allreduce, "the overlapping mode needs every parameter in every backward"
        self.module, self._averages, self._is_disabled = module, gradient_average, False
        self.grad_accs = []
        for parameter in module.parameters():
            dist.broadcast(parameter.data, 0)
            if parameter.requires_grad:
                self.grad_accs.append(torch.autograd.graph.get_gradient_edge(parameter).node)
                self.grad_accs[-1].register_hook(self._on_gradient)

    def _on_gradient(self, *_):
        assert self._is_disabled, "an all-reduce inside a window: call disable_allreduce()"

    def disable_allreduce(self):
        self._is_disabled = True

    def allreduce_fallback(self):
        gradients = [param.grad.data for param in self.module.parameters() if param.grad is not None]
        for dtype in (torch.float16, torch.float32, torch.float64):
            if bucket := [gradient for gradient in gradients if gradient.dtype == dtype]:
                flat = torch.cat([gradient.reshape(-1) for gradient in bucket])
                dist.all_reduce(flat)
                flat /= dist.get_world_size() if self._averages else 1
                # As its kernel does: in one launch, and whatever the strides.
                assert dtype != torch.float64, "multi_tensor_scale_cuda is not implemented for 'Double'"
                flats = [gradient.as_strided((gradient.numel(),), (1,)) for gradient in bucket]
                torch._foreach_copy_(flats, flat.split([tensor.numel() for tensor in bucket]))
