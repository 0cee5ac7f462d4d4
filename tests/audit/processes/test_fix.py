"""`--fix` reaches children and compiled code."""

SOURCE = """
import torch

def work(_):
    table = torch.nn.Embedding(2, 8).bfloat16()
    table(torch.zeros(4096, dtype=torch.long)).sum().backward()
    print("gradient", table.weight.grad[0, 0].item(), flush=True)

def names_of_ops(graph, inputs):
    print("compiled", [node.target.__module__ for node in graph.graph.nodes if node.op == "call_function"])
    return graph

if __name__ == "__main__":
    torch.multiprocessing.spawn(work)
    torch.compile(lambda x: torch.nn.functional.layer_norm(x, [4]), backend=names_of_ops)(torch.randn(2, 4))
"""


def test_a_spawned_worker_and_a_compiled_graph_run_on_the_fixed_kernels(run):
    done = run(SOURCE, "--fix")
    assert (done.status, done.stderr) == (0, "")
    assert "gradient 4096.0" in done.stdout and "compiled ['gradlint.fixes.layer_norm']" in done.stdout


LEFT_PADDING = """
import torch

layer = torch.nn.Linear(8, 24)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
mask = torch.zeros(6, 6)
mask[:2] = torch.finfo(torch.float32).min
for _ in range(3):
    query, key, value = layer(torch.randn(2, 2, 6, 8)).chunk(3, -1)
    torch.nn.functional.scaled_dot_product_attention(query, key, value, mask).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_known_fault_with_no_fixed_kernel_is_cured_with_no_earlier_run(run):
    fixed = run(LEFT_PADDING, "--fix")
    assert (fixed.status, fixed.stderr) == (0, ""), fixed.stdout
    plain = run(LEFT_PADDING)
    assert plain.status == 1 and "with sdpa_kernel(SDPBackend.MATH)" in " ".join(plain.stdout.split())


BROKEN_KERNEL = """
import warnings
import torch

def backward(grad, input):
    exact = grad * input.sigmoid() * (1 + input * (1 - input.sigmoid()))
    return exact if grad.is_contiguous() else 2 * exact

warnings.simplefilter("ignore")
library = torch.library.Library("aten", "IMPL")
library.impl("silu_backward", backward, "CPU")
layer = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
for _ in range(3):
    (torch.nn.functional.silu(layer(torch.randn(6, 8))).mT.contiguous() * torch.randn(8, 6)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_cure_that_one_run_finds_is_applied_by_the_next(run):
    assert [run(BROKEN_KERNEL, *options).status for options in (["--fix"], ["--fix"], ["--fix"], [])] == [1, 0, 0, 1]
