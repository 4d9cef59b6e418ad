"""The kernels behind SyncBatchNorm, which torch has for CUDA alone, written out for CPU tensors."""

import torch


def _per_channel(values, like):
    return values.view(-1, *[1] * (like.ndim - 2))


def _other_axes(values):
    return [0, *range(2, values.ndim)]


def _stats(values, eps):
    variance, mean = torch.var_mean(values.float(), _other_axes(values), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(values, means, inverse_deviations, running_mean, running_var, momentum, eps, counts):
    count = counts.sum()
    shares = (counts / count)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_deviations**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _elemt(values, weight, bias, mean, inverse_deviation, eps):
    gain = inverse_deviation if weight is None else inverse_deviation * weight
    output = (values - _per_channel(mean, values)) * _per_channel(gain, values)
    return (output if bias is None else output + _per_channel(bias, values)).to(values.dtype)


def _backward_reduce(gradient, values, mean, inverse_deviation, weight, *_):
    total = gradient.float().sum(_other_axes(values))
    centred_total = (gradient * (values - _per_channel(mean, values))).sum(_other_axes(values))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centred_total, (centred_total * inverse_deviation).to(dtype), total.to(dtype, copy=True)


def _backward_elemt(gradient, values, mean, inverse_deviation, weight, total, centred_total, counts):
    count = counts.sum()
    slope = _per_channel(centred_total / count * inverse_deviation**2, values)
    centred = gradient - _per_channel(total / count, values) - (values - _per_channel(mean, values)) * slope
    gain = inverse_deviation if weight is None else inverse_deviation * weight
    return (centred * _per_channel(gain, values)).to(values.dtype)


KERNELS = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats_with_counts,
    "batch_norm_elemt": _elemt,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_elemt,
}
