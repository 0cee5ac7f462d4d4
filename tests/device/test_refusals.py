import pytest

from gradlint.device.refusals import refusal


@pytest.mark.parametrize(
    "message",
    [
        "rnn: hx is not contiguous",
        "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout",
        "cuDNN Frontend error: [cudnn_frontend] Error: No execution plans support the graph.",
        "User specified an unsupported autocast device_type 'mps'",
        "could not create a primitive descriptor for an LSTM forward propagation primitive",
        "foreach=True is not supported with XLA",
        "\"roi_pool_forward_kernel\" not implemented for 'BFloat16'",
    ],
)
def test_a_refusal_gives_the_backends_own_words(message):
    assert refusal(RuntimeError(message)) == message


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: misaligned address"),
        RuntimeError("CUDA error: operation is not supported on global/shared address space"),
        RuntimeError('false INTERNAL ASSERT FAILED at "Copy.mm":1, please report a bug to PyTorch. Unsupported dtype'),
        RuntimeError("p.query_ptr is not correctly aligned"),
        RuntimeError("view size is not compatible with input tensor's size and stride"),
        KeyError("not implemented for 'Half'"),
    ],
)
def test_a_fault_is_no_refusal(error):
    assert refusal(error) is None
