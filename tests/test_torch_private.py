import subprocess
import sys

import pytest
import torch

from gradlint import torch_private


def test_every_batch_norm_layer_has_one_base():
    for layer in (torch.nn.BatchNorm1d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm):
        assert issubclass(layer, torch_private.BatchNormBase)


def test_unregister_removes_a_kernel_while_the_library_is_still_held():
    schemas = torch.library.Library("gradlint_unregister", "DEF")
    schemas.define("double(Tensor x) -> Tensor")
    kernels = torch.library.Library("gradlint_unregister", "IMPL")
    kernels.impl("double", lambda x: 2 * x, "CPU")
    assert torch.ops.gradlint_unregister.double(torch.ones(())) == 2
    torch_private.unregister(kernels)
    with pytest.raises(NotImplementedError):
        torch.ops.gradlint_unregister.double(torch.ones(()))
    # An op whose library was only collected stays in torch.ops, where it breaks the compiler of torch 2.11.
    torch_private.unregister(schemas)


def test_the_python_dispatcher_finds_a_new_kernel_once_its_cache_is_cleared():
    from torch._dispatch.python import enable_python_dispatcher

    op, library, zero = torch.ops.aten.sinh.default, torch.library.Library("aten", "IMPL"), torch.zeros(())
    with enable_python_dispatcher():
        assert op(zero) == 0
        library.impl(op, torch.cosh, "AutogradCPU")
        torch_private.clear_dispatch_cache(op)
        result = op(zero)
    torch_private.unregister(library)
    torch_private.clear_dispatch_cache(op)
    assert result == 1


def test_an_override_can_call_torchs_own_autograd_kernel():
    def doubled(tensor):
        return 2 * torch_private.torchs_autograd_kernel(torch.ops.aten.sinh.default, tensor)

    library, zero = torch.library.Library("aten", "IMPL"), torch.zeros((), requires_grad=True)
    library.impl("sinh", doubled, "AutogradCPU")
    result = torch.sinh(zero)
    torch_private.unregister(library)
    assert torch.autograd.grad(result, zero) == (2,)


def test_is_forward_mode_only_inside_a_dual_level():
    with torch.autograd.forward_ad.dual_level():
        assert torch_private.is_forward_mode()
    assert not torch_private.is_forward_mode()


def test_an_op_tells_its_name_its_arguments_and_what_it_writes():
    add = torch.ops.aten.add_.Tensor
    assert torch_private.op_name(add) == "add_"
    assert torch_private.argument_names(add) == ("self", "other", "alpha")
    assert torch_private.written_arguments(add) == ("self",)


def test_a_dispatch_mode_sees_backward_ops_and_their_node():
    seen = {}

    class Mode(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            node = torch_private.current_node()
            seen[torch_private.op_name(op)] = node and node.name()
            return op(*args, **(kwargs or {}))

    with Mode():
        torch.ones((), requires_grad=True).tanh().backward()
    assert (seen["tanh"], seen["tanh_backward"]) == (None, "TanhBackward0")


def test_a_tree_gives_its_leaves_in_order():
    assert torch_private.tree_flatten({"a": [1, (2,)], "b": 3})[0] == [1, 2, 3]


def test_a_module_runs_on_what_is_put_in_its_slots():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch_private.tensor_slots(layer)[0]["weight"] = torch.full((1, 1), 3.0)
    assert layer(torch.ones(1)) == 3


def test_compiled_code_gives_back_its_original_and_compiles_again_after_a_reset():
    graphs, layer = [], torch.nn.Tanh()

    def fn(x):
        return x + 1

    compiled = torch.compile(fn, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch_private.uncompiled(compiled) is fn
    assert torch_private.uncompiled(torch.compile(layer)) is layer
    compiled(torch.ones(1))
    torch_private.reset_compiler()
    compiled(torch.ones(1))
    assert len(graphs) == 2


def test_compiled_code_runs_eagerly_for_a_while():
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: lambda x: (x + 2,), fullgraph=True)
    assert compiled(torch.zeros(1)) == 2
    with torch_private.eagerly():
        assert compiled(torch.zeros(1)) == compiled(torch.zeros(1, dtype=torch.float64)) == 1
    assert compiled(torch.zeros(1)) == 2


def test_function_modes_can_be_read_set_and_hidden():
    from torch.overrides import TorchFunctionMode

    seen = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, fn, types, args=(), kwargs=None):
            seen.append(fn)
            return fn(*args, **(kwargs or {}))

    class Refusing(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, *_):
            raise AssertionError

    with Noting() as mode, Refusing():
        with torch_private.unobserved():
            torch.ones(1)
        assert torch_private.function_modes() == [mode] and not seen
    torch.set_default_device("cpu")
    try:
        with torch.device("cpu"):
            assert list(map(torch_private.is_default_device_mode, torch_private.function_modes())) == [True, False]
    finally:
        torch.set_default_device(None)


def test_nodes_are_numbered_in_order_and_views_and_versions_are_known():
    base = torch.ones(4, requires_grad=True) * 2
    number, before = torch_private.next_sequence_number(), torch_private.version(base)
    view = base[1:]
    assert torch_private.sequence_number(view.grad_fn) == number and torch_private.view_base(view) is base
    view.mul_(2)
    assert torch_private.version(base) > before


def test_transforms_steps_and_module_calls_can_be_told_from_inside():
    import inspect

    found = []
    torch.vmap(lambda x: found.append(torch_private.is_transforming()) or x)(torch.ones(2))
    torch.optim.SGD([torch.ones(1)]).step(lambda: found.append(torch_private.optimizer_step_depth()))
    assert (found, torch_private.is_transforming(), torch_private.optimizer_step_depth()) == ([True, 1], False, 0)

    class Caller(torch.nn.Module):
        def forward(self):
            return [s.frame.f_locals["self"] for s in inspect.stack(0) if s.frame.f_code is torch_private.MODULE_CALL]

    module = Caller()
    assert module() == [module]


def test_the_compiler_has_entry_hooks_and_one_call_of_its_backend():
    from torch._dynamo.eval_frame import OptimizeContext
    from torch._dynamo.output_graph import OutputGraph

    dynamo = torch.compile(torch.nn.Identity(), backend="eager").dynamo_ctx
    assert isinstance(dynamo, OptimizeContext) and isinstance(vars(dynamo)["enter_exit_hooks"], list)
    assert callable(vars(OutputGraph)["call_user_compiler"])


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only allow_tf32")
def test_fp32_precision_is_what_the_public_settings_say():
    assert torch_private.fp32_precision("matmul") == torch.backends.cuda.matmul.fp32_precision
    assert torch_private.fp32_precision("conv") == torch.backends.cudnn.conv.fp32_precision
    assert torch_private.fp32_precision("rnn") in ("none", "ieee", "tf32")


def test_an_optimizers_own_step_hooks_are_seen():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        assert not torch_private.has_step_hooks(optimizer)
        with register(lambda *_: None):
            assert torch_private.has_step_hooks(optimizer)


def test_every_backward_pass_starts_at_the_entry(monkeypatch):
    seen, original = [], getattr(*torch_private.BACKWARD_ENTRY)

    def entry(roots, *args, **kwargs):
        seen.append((roots[0] is loss, kwargs["accumulate_grad"]))
        return original(roots, *args, **kwargs)

    monkeypatch.setattr(*torch_private.BACKWARD_ENTRY, entry)
    x = torch.ones(2, requires_grad=True)
    loss = x.sum()
    loss.backward()
    torch.autograd.grad(loss, x)
    assert seen == [(True, True), (True, False)]


def test_an_eager_mode_leaves_the_compiler_unloaded():
    script = """
import sys, torch, gradlint
before = "torch._dynamo" in sys.modules
assert gradlint.check(torch.sin, torch.ones(3, requires_grad=True)).ok
assert ("torch._dynamo" in sys.modules) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_leaf_cast_and_bookkeeping_nodes_are_told_apart():
    leaf = torch.ones(4, requires_grad=True)
    cast = leaf.half()
    assert torch_private.is_cast_node(cast.grad_fn) and torch_private.leaf_of(cast.grad_fn) is None
    assert torch_private.leaf_of(cast.grad_fn.next_functions[0][0]) is leaf
    assert not torch_private.is_bookkeeping_node(cast.grad_fn)
    view = cast[1:]
    view.mul_(2)
    assert torch_private.is_bookkeeping_node(view.grad_fn) and torch_private.is_bookkeeping_node(cast.grad_fn)


def test_the_node_of_once_differentiable_is_recognised():
    leaf = torch.ones(4, requires_grad=True)
    backward = torch.autograd.function.once_differentiable(lambda ctx, grad: 2 * grad)
    assert torch_private.is_once_differentiable_node(backward(None, leaf).grad_fn)
    assert not any(map(torch_private.is_once_differentiable_node, (None, (2 * leaf).grad_fn)))


def test_a_mode_can_scale_a_tensor_that_has_no_memory():
    class Passing(torch_private.EagerDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return torch_private.run_in_mode(op, args, kwargs or {})

    with Passing():
        scaled = torch.ops.aten.mul.Scalar(torch._efficientzerotensor(3), 2.0)
    assert (scaled + torch.zeros(3)).tolist() == [0, 0, 0]


def test_tangents_and_values_are_read_under_torch_func():
    x, seen = torch.arange(6.0).view(2, 3), {}

    class Applied(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, fn, types, args=(), kwargs=None):
            seen["function"] = seen.get("function") or torch_private.applied_function(fn, args)
            return fn(*args, **kwargs or {})

    class Twice(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        jvp = staticmethod(lambda ctx, tangent: 2 * tangent)

    def read(column):
        assert torch_private.is_plain_forward_mode()
        tangent = torch_private.tangent_of(column)
        with torch_private.outside_transforms():
            (whole, dims), (moves, _) = map(torch_private.unwrapped, (column, tangent))
            seen.update(values=(whole.movedim(dims[0], 1) + 0).tolist(), tangent=float(moves.sum()))
        with Applied():
            return Twice.apply(column)

    torch.vmap(lambda column: torch.func.jvp(read, (column,), (2 * column,))[1], in_dims=1)(x)
    assert seen == {"values": x.tolist(), "tangent": 30.0, "function": Twice}
    torch.func.jvp(
        torch.vmap(lambda row: row * seen.setdefault("plain", torch_private.is_plain_forward_mode())), (x,), (x,)
    )
    assert seen["plain"] is False


def test_a_scaler_hands_its_state_to_a_fused_optimizer_for_one_step():
    weight, seen = torch.ones(2, requires_grad=True), []
    optimizer, scaler = torch.optim.SGD([weight], 0.1, fused=True), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer.register_step_pre_hook(lambda *_: seen.extend(map(float, torch_private.scaler_state(optimizer))))
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert seen == [0, 8] and torch_private.scaler_state(optimizer) == (None, None)


def test_compiles_and_compiled_calls_can_be_hooked():
    events, layer = [], torch.nn.Linear(1, 1)

    def compile_graph(graph, backend):
        inputs = [node.name for node in graph.graph.nodes if node.op == "placeholder"]
        events.append("features" in map(torch_private.placeholder_label, inputs))
        compiled = backend()

        def wrapper(*arguments):
            events.append("graph")
            return compiled(*arguments)

        torch_private.copy_backend_attributes(compiled, wrapper)
        return wrapper

    def enter():
        events.append("enter")
        return lambda: events.append("exit")

    compiled = torch.compile(lambda features: layer(features), backend="aot_eager")
    with torch_private.around_graph_compiles(compile_graph), torch_private.around_compiled_calls(enter):
        compiled(torch.ones(1))
    compiled(torch.ones(1))
    assert events == ["enter", True, "graph", "exit", "graph"]


def test_arguments_are_named_by_the_schema_and_defaults_are_left_out():
    add = torch.ops.aten.add.Tensor
    assert torch_private.by_name(add, (1, 2), {}) == {"self": 1, "other": 2}
    assert torch_private.by_name(add, (1, 2), {"alpha": 3}) == {"self": 1, "other": 2, "alpha": 3}


def test_a_functions_forward_and_its_backward_can_be_told_from_other_code():
    def where():
        return torch_private.in_function_forward(), torch_private.in_backward()

    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(where())
            return x.clone()

        @staticmethod
        def backward(ctx, grad_output):
            seen.append(where())
            return grad_output

    Noting.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [(True, False), (False, True)]
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert where() == (False, False)


def test_setting_the_function_modes_replaces_them_in_order():
    modes = [torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode()]
    torch_private.set_function_modes(modes)
    found = torch_private.function_modes()
    torch_private.set_function_modes([])
    assert (found, torch_private.function_modes()) == (modes, [])


def test_trees_are_mapped_by_leaf_by_type_and_with_paths():
    tree = {"a": [1, "b"]}
    assert torch_private.tree_map(str, tree) == torch_private.tree_map_only(int, str, tree) == {"a": ["1", "b"]}
    paths = torch_private.tree_map_with_path(lambda path, leaf: "".join(map(str, path)), tree)
    assert paths == {"a": ["['a'][0]", "['a'][1]"]}


def test_the_private_use_backend_has_a_name_that_torch_takes_for_a_device():
    name = torch_private.private_use_name()
    assert torch.device(name).type == name != "cpu"


def test_without_cudnn_turns_only_cudnn_off_and_on_again():
    with torch_private.without_cudnn():
        assert not torch.backends.cudnn.enabled and torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.enabled


def test_only_views_share_the_identity_of_a_storage():
    tensor, other = torch.empty(2, 3, device="meta"), torch.empty(2, 3, device="meta")
    identity = torch_private.storage_identity
    assert identity(tensor) == identity(tensor[1]) != identity(other)


def test_a_traced_node_has_its_value_and_shows_a_transform():
    graphs = []

    def backend(graph, inputs):
        graphs.append([(torch_private.example_value(n), torch_private.is_transform_node(n)) for n in graph.graph.nodes])
        return graph

    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(3))
    torch.compile(torch.func.grad(lambda x: x.cos().sum()), backend=backend)(torch.ones(3))
    plain, transformed = graphs
    assert plain[0][0].shape == (3,)
    assert [any(shows for _, shows in nodes) for nodes in (plain, transformed)] == [False, True]


def test_around_clipping_reaches_a_function_that_was_imported_earlier():
    clip, weight = torch.nn.utils.clip_grad_value_, torch.zeros(1)
    weight.grad = torch.ones(1)
    with torch_private.around_clipping(clip, lambda body: lambda param, limit: body(param, limit / 2)):
        clip(weight, 1.0)
    assert weight.grad == 0.5
    clip(weight, 0.25)
    assert weight.grad == 0.25


def test_holds_local_norm_tells_a_partial_norm_from_a_partial_sum():
    math_ops = pytest.importorskip("torch.distributed.tensor._ops._math_ops")
    assert torch_private.holds_local_norm(math_ops._NormPartial(norm_type=2))
    assert not torch_private.holds_local_norm(math_ops.Partial())


def test_a_preserved_version_lets_a_pending_backward_run():
    x = torch.ones(3, requires_grad=True)
    factor = torch.full((3,), 2.0)
    product = (x * factor).sum()
    with torch_private.version_preserved(factor):
        factor.add_(0)
    product.backward()
    assert torch.equal(x.grad, factor)


def test_the_host_replays_no_cuda_graph():
    assert not torch_private.replays_cuda_graphs(torch.device("cpu"))


def test_a_traced_node_has_an_example_value_and_a_higher_order_op_is_known():
    def backend(graph, inputs):
        values.extend(torch_private.example_value(node) for node in graph.graph.nodes if node.op != "output")
        return graph

    values = []
    torch.compile(lambda x: x.detach() + 5, backend=backend)(torch.ones(2, requires_grad=True))
    assert [value.requires_grad for value in values] == [True, False, False]
    assert torch_private.is_higher_order(torch.ops.higher_order.cond)
    assert not torch_private.is_higher_order(torch.ops.aten.add.Tensor)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_torchscript_shows_its_tensors_and_can_be_copied():
    module = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2).eval()))
    method, x = module.forward, torch.randn(3, 2)
    assert isinstance(method, torch_private.SCRIPT_CALLABLES)
    assert torch_private.script_module_tensors(method.owner).keys() == module.state_dict().keys()
    assert torch.equal(torch_private.unoptimized_copy(method)(method.owner, x), module(x))


def test_saved_tensors_are_named_and_are_none_once_autograd_would_refuse_them():
    x = torch.ones(2, requires_grad=True).clone()
    node = x.sin().grad_fn
    assert {name: tensor.tolist() for name, tensor in torch_private.saved_tensors(node).items()} == {"self": [1, 1]}
    x.add_(1)
    assert torch_private.saved_tensors(node) == {}


def test_hooks_on_saved_tensors_are_noticed_and_left_working():
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(1) or tensor, lambda tensor: tensor):
        assert torch_private.has_saved_tensor_hooks()
        torch.ones(2, requires_grad=True).sin()
    assert packed and not torch_private.has_saved_tensor_hooks()


def test_a_checkpoint_shows_what_it_saves_both_times():
    from torch.utils.checkpoint import checkpoint

    seen = []

    def observer(frame):
        return lambda tensor: seen.append((id(frame), tensor.tolist()))

    with torch_private.around_checkpoint_saves(observer, observer):
        checkpoint(torch.sin, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
    assert len(seen) == 2 and seen[0] == seen[1]


def test_the_store_can_be_read_until_the_process_group_ends():
    from torch import distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch_private.default_store().set("key", "value")
    read = []
    with torch_private.before_process_group_ends(lambda: read.append(torch_private.default_store().get("key"))):
        dist.destroy_process_group()
    assert read == [b"value"] and sum(hasattr(dist.ProcessGroup, name) for name in torch_private.GATHER_METHODS) >= 2


def test_function_of_names_the_custom_function_of_a_node():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    x = torch.ones(2, requires_grad=True)
    assert torch_private.function_of(Same.apply(x).grad_fn) is Same
    assert torch_private.function_of(x.sin().grad_fn) is None


def test_a_batch_of_gradients_is_told_from_a_plain_one():
    x, seen = torch.ones(2, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda grad: seen.append(torch_private.is_batched(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.vmap(lambda row: torch.autograd.grad(y, x, row))(torch.eye(2))
    assert seen == [False, True, True]


def test_a_gradcheck_that_was_bound_earlier_is_wrapped():
    gradcheck, seen = torch.autograd.gradcheck, []
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    with torch_private.around_gradchecks(lambda check, arguments: seen.append(arguments) or check()):
        assert gradcheck(torch.sin, x)
    assert gradcheck(torch.cos, x)
    assert [(given["func"], given["inputs"], given["check_backward_ad"]) for given in seen] == [(torch.sin, x, True)]


def test_a_hidden_function_is_left_out_of_a_compiled_graph():
    hidden = torch_private.hidden_from_compiler(torch.compiler.is_dynamo_compiling)
    assert torch.compile(lambda x: x + hidden(), backend="eager")(torch.zeros(())).item() == 0


def test_compiling_is_seen_while_tracing_and_inside_a_backend():
    seen = []

    def backend(graph, inputs):
        seen.append(torch_private.is_compiling())
        return graph

    compiled = torch.compile(lambda x: x + torch_private.is_compiling(), backend=backend, fullgraph=True)
    assert compiled(torch.zeros(())).item() == 1 and seen == [True] and not torch_private.is_compiling()


def test_the_overloads_and_keys_that_a_cure_needs_are_found():
    overloads = torch_private.differentiable_overloads("aten", "index_add")
    assert torch.ops.aten.index_add.default in overloads and torch.ops.aten.index_add.out not in overloads
    assert torch_private.differentiable_overloads("aten", "no_such_op") == []
    assert torch_private.autograd_key("cuda") == "AutogradCUDA"
    assert callable(torch_private.decomposition_of(torch.ops.aten.upsample_nearest2d.vec))
    given = torch_private.by_name(torch.ops.aten.add.Tensor, (1, 2), {"alpha": 3})
    assert torch_private.split_arguments(torch.ops.aten.add.Tensor, given) == ([1, 2], {"alpha": 3})


@pytest.mark.parametrize("is_compiled", [False, True])
def test_around_module_calls_sees_keywords_and_leaves_nothing_behind(is_compiled):
    seen, module = [], torch.nn.Tanh()

    def run(module, call, *args, **kwargs):
        seen.append(list(kwargs))
        return call(*args, **kwargs)

    with torch_private.around_module_calls(lambda: not torch.compiler.is_compiling(), run):
        if is_compiled:
            module.compile(backend="eager")
        kept = module._call_impl
        assert module(input=torch.zeros(1)).item() == 0
    module(torch.zeros(1))
    kept(torch.zeros(1))
    assert seen == [["input"]]
