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
