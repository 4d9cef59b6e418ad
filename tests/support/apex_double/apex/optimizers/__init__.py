import torch


class FusedAdam(torch.optim.Optimizer):
    """As in Apex, `step` is counted per group, and `zero_grad` takes no arguments."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def zero_grad(self):
        super().zero_grad()

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            count = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for parameter in (param for param in group["params"] if param.grad is not None):
                state = self.state[parameter]
                mean = state.setdefault("exp_avg", torch.zeros_like(parameter)).lerp_(parameter.grad, 1 - first)
                square = state.setdefault("exp_avg_sq", torch.zeros_like(parameter)).lerp_(
                    parameter.grad**2, 1 - second
                )
                direction = mean / (1 - first**count) / ((square / (1 - second**count)).sqrt() + group["eps"])
                parameter -= group["lr"] * self._ratio(parameter, direction) * direction

    def _ratio(self, parameter, direction):
        return 1


class FusedLAMB(FusedAdam):
    """It clips at a norm of 1 by itself."""

    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_([param for group in self.param_groups for param in group["params"]], 1.0)
        super().step()

    def _ratio(self, parameter, direction):
        return parameter.norm() / direction.norm()
