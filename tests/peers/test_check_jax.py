"""`gradgate.check` on JAX functions."""

import os

import pytest

import gradgate

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests need the GPU too
jax = pytest.importorskip("jax")
jnp = jax.numpy

FEW = {"one_of": {"T": 17, "C": 40, "B": 2}}  # each shape is compiled


@jax.jit
def rms_norm(x, weight):
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (wide * jax.lax.rsqrt((wide**2).mean(axis=-1, keepdims=True) + 1e-6) * weight).astype(
        x.dtype
    )


@pytest.mark.parametrize("dtype", [jnp.float64, jnp.float32, jnp.bfloat16, jnp.float16])
def test_each_dtype_reaches_the_kernel_and_passes(dtype):
    seen = set()

    def fn(x, weight):
        seen.add(x.dtype)
        return rms_norm(x, weight)

    report = gradgate.check("rms_norm", fn, dtype=dtype, **FEW)
    assert report.passed, str(report)
    assert seen == {jnp.dtype(dtype)}
    assert not jax.config.jax_enable_x64


def test_jaxs_attention_passes():
    fn = jax.jit(lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True))
    sizes = {"B": 2, "T": [1, 33], "H": 4, "N": 16}
    report = gradgate.check("attention", fn, "jax", device="cpu", grouped=True, one_of=sizes)
    assert report.passed, str(report)


def test_targets_get_no_gradient():
    @jax.jit
    def fn(logits, targets):
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), targets.clip(0)[:, None], axis=1)
        return jnp.where(targets == -100, 0, -picked[:, 0])

    report = gradgate.check("cross_entropy", fn, one_of={"T": 9, "V": 33})
    assert report.passed, str(report)


def test_a_stopped_gradient_fails_by_name():
    report = gradgate.check("rms_norm", lambda x, w: rms_norm(x, jax.lax.stop_gradient(w)), **FEW)
    assert report.failing == ["dweight"]
    assert "all zero" in str(report)
