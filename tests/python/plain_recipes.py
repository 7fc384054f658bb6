"""The built-in recipes in plain PyTorch. Each cast takes a matrix with the summed axis last."""

import torch
import torch.nn.functional as F

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SIGNS = torch.tensor([1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--"])


def e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def e5m2(x):
    return x.clamp(-57344, 57344).to(torch.float8_e5m2).float()


def e2m1(x):
    middles = (E2M1[1:] + E2M1[:-1]) / 2
    size = x.abs().contiguous()
    low, high = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return E2M1[torch.where(low % 2 == 0, low, high)].copysign(x)


def amax(x, rows, columns):
    blocks = F.max_pool2d(x.abs()[None], (rows, columns), ceil_mode=True)[0]
    spread = blocks.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return spread[: x.shape[0], : x.shape[1]]


def divide(number, x):
    return torch.tensor(float(number)) / x  # `number / x` would multiply by a reciprocal


def current(element, top):
    def cast(x):
        multiplier = divide(top, x.abs().max())
        return element(x * multiplier) * divide(1, multiplier)

    return cast


def blockwise(rows):
    def cast(x):
        multiplier = torch.exp2(divide(448, amax(x, rows, 128)).frexp().exponent - 1.0)
        return e4m3(x * multiplier) / multiplier

    return cast


def microscaled(element, top):
    def cast(x):
        scale = torch.exp2((amax(x, 1, 32) * (1 / top)).double().log2().ceil()).float()
        return element(x / scale) * scale

    return cast


def nvfp4(rows):
    def cast(x):
        g = divide(2688, x.abs().max())
        s, d = e4m3(amax(x, rows, 16) * (g * (1 / 6))), divide(1, g)
        return e2m1(x * divide(1, s * d)) * s * d

    return cast


def rotated(cast):
    two = torch.tensor([[1.0, 1], [1, -1]])
    h16 = torch.kron(torch.kron(two, two), torch.kron(two, two))

    def transform(x):
        whole = x.shape[1] // 16 * 16
        groups = (x[:, :whole].unflatten(1, (-1, 16)) * SIGNS).double() @ h16.double() / 4
        return cast(torch.cat([groups.flatten(1).float(), x[:, whole:]], 1))

    return transform


# X, W; dY, W; dY, X. The 4-bit recipes are given with nearest rounding in place of stochastic.
_fp8, _fp8_gradient, _mxfp4 = current(e4m3, 448), current(e5m2, 57344), microscaled(e2m1, 6)
CASTS = {
    "fp32": [lambda x: x] * 6,
    "bf16": [lambda x: x.bfloat16().float()] * 6,
    "fp8": [_fp8, _fp8, _fp8_gradient, _fp8, _fp8_gradient, _fp8],
    "fp8-block": [blockwise(rows) for rows in (1, 128, 1, 128, 1, 1)],
    "mxfp8": [microscaled(e4m3, 448)] * 6,
    "mxfp4": [_mxfp4] * 4 + [rotated(_mxfp4)] * 2,
    "nvfp4": [nvfp4(1), nvfp4(16), nvfp4(1), nvfp4(16), rotated(nvfp4(1)), rotated(nvfp4(1))],
}


def linear(recipe, x, w, dy):
    """Returns Y, dX and dW."""
    operands = x, w, dy, w.T, dy.T, x.T
    q = [cast(m.detach()).double() for cast, m in zip(CASTS[recipe], operands, strict=True)]
    return [(q[i] @ q[i + 1].T).float() for i in (0, 2, 4)]
