"""torch.compile, TorchScript, torch.export, make_fx and torch.func."""

import torch
from probes import (
    EPOCH_COUNT,
    compute_digest,
    compute_loss,
    create_tensors,
    create_training,
    observe_training,
    train_model,
)
from torch.fx.experimental.proxy_tensor import make_fx


def list_nodes(graph_module):
    return [f"{node.op} {getattr(node.target, '__name__', node.target)}" for node in graph_module.graph.nodes]


class RecordingBackend:
    """Runs graphs eagerly, and records the nodes of each compilation."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph_module, example_inputs):
        self.graphs.append(list_nodes(graph_module))
        return graph_module.forward


def run_steps(step_function, loader):
    for epoch in range(EPOCH_COUNT):
        for batch in loader:
            result = step_function(batch)
        print(epoch, result)


def case_fullgraph_model(step_count):
    model, optimizer, loader = create_training(step_count)
    backend = RecordingBackend()
    train_model(torch.compile(model, backend=backend, fullgraph=True), optimizer, loader)
    return observe_training(model, optimizer) | {"graphs": backend.graphs}


def train_with_compiled_step(step_count, **options):
    model, optimizer, loader = create_training(step_count, torch.optim.SGD)
    backend = RecordingBackend()

    @torch.compile(backend=backend, **options)
    def run_train_step(batch):
        loss = compute_loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run_steps(run_train_step, loader)
    return observe_training(model, optimizer) | {"graphs": backend.graphs}


def case_compiled_train_step(step_count):
    return train_with_compiled_step(step_count)


def case_compiled_train_step_with_traced_backward(step_count):
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        return train_with_compiled_step(step_count)


def case_compiled_epoch_with_scaler(step_count):
    model, optimizer, loader = create_training(step_count, torch.optim.SGD)
    scaler = torch.amp.GradScaler("cpu")
    backend = RecordingBackend()

    @torch.compile(backend=backend)
    def train_one_epoch():
        for batch in loader:
            optimizer.zero_grad()
            scaler.scale(compute_loss(model, batch)).backward()
            scaler.step(optimizer)
            scaler.update()

    for _ in range(EPOCH_COUNT):
        train_one_epoch()
    return observe_training(model, optimizer) | {"graphs": backend.graphs}


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(group["lr"] * parameter.grad.sign())


def train_with_compiled_optimizer(step_count, optimizer_class, fullgraph):
    model, optimizer, loader = create_training(step_count, optimizer_class)
    backend = RecordingBackend()

    @torch.compile(backend=backend, fullgraph=fullgraph)
    def apply_gradients():
        optimizer.step()

    def run_train_step(batch):
        optimizer.zero_grad()
        compute_loss(model, batch).backward()
        apply_gradients()

    run_steps(run_train_step, loader)
    return observe_training(model, optimizer) | {"graphs": backend.graphs}


def case_compiled_adamw(step_count):
    return train_with_compiled_optimizer(step_count, torch.optim.AdamW, fullgraph=False)


def case_fullgraph_muon(step_count):
    return train_with_compiled_optimizer(step_count, torch.optim.Muon, fullgraph=True)


def case_fullgraph_adafactor(step_count):
    return train_with_compiled_optimizer(step_count, torch.optim.Adafactor, fullgraph=True)


def case_fullgraph_custom(step_count):
    return train_with_compiled_optimizer(step_count, SignDescent, fullgraph=True)


def case_inductor(step_count):
    model, optimizer, loader = create_training(step_count, SignDescent)
    # Scalar code needs no probing of the CPU's vector extensions, which compiles several test programs.
    options = {"cpp.simdlen": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    with torch._inductor.config.patch(options):
        apply_gradients = torch.compile(lambda: optimizer.step(), fullgraph=True)

        def run_train_step(batch):
            optimizer.zero_grad()
            compute_loss(model, batch).backward()
            apply_gradients()

        run_steps(run_train_step, loader)
    return observe_training(model, optimizer)


def case_scripted_model(step_count):
    model, optimizer, loader = create_training(step_count)
    scripted = torch.jit.script(model)
    train_model(scripted, optimizer, loader)
    return observe_training(model, optimizer) | {
        "graph": [node.kind() for node in scripted.inlined_graph.nodes()]
    }


def case_traced_model(step_count):
    model, optimizer, loader = create_training(step_count)
    traced = torch.jit.trace(model, torch.ones(2, 4), check_trace=False)
    train_model(traced, optimizer, loader)
    return observe_training(model, optimizer) | {
        "graph": [node.kind() for node in traced.inlined_graph.nodes()]
    }


def save_tensor(tensor: torch.Tensor):
    torch.save(tensor, "tensor.pt")
    return tensor


def run_backward(tensor: torch.Tensor):
    torch.autograd.backward([(tensor * tensor).sum()])
    return tensor.grad


def observe_torchscript(step_count, compile_function):
    train_model(*create_training(step_count))
    compiled = compile_function()
    return {"code": compiled.code, "result": compiled(torch.ones(2, requires_grad=True)).tolist()}


def case_script_save(step_count):
    return observe_torchscript(step_count, lambda: torch.jit.script(save_tensor))


def case_script_backward(step_count):
    return observe_torchscript(step_count, lambda: torch.jit.script(run_backward))


def case_trace_save_and_backward(step_count):
    def double_tensor(tensor):
        torch.save({"name": "traced"}, "traced.pt")
        torch.autograd.backward([tensor.sum() / 2])
        return tensor * 2

    example = torch.ones(2, requires_grad=True)
    return observe_torchscript(step_count, lambda: torch.jit.trace(double_tensor, example, check_trace=False))


def case_export(step_count):
    model, optimizer, loader = create_training(step_count)
    train_model(model, optimizer, loader)
    example = (torch.ones(2, 4),)
    programs = [torch.export.export(model.eval(), example, strict=strict) for strict in (False, True)]
    torch.export.save(programs[0], "model.pt2")
    return {
        "graphs": [list_nodes(program.graph_module) for program in programs],
        "output": compute_digest(torch.export.load("model.pt2").module()(*example)),
    }


def case_make_fx_backward(step_count):
    train_model(*create_training(step_count))

    def compute_gradient(weight, inputs):
        ((inputs @ weight).square().mean() / 2).backward()
        return weight.grad

    def trace_gradient(mode):
        return make_fx(compute_gradient, tracing_mode=mode)(
            torch.ones(4, requires_grad=True), torch.ones(2, 4)
        )

    return {mode: list_nodes(trace_gradient(mode)) for mode in ("real", "fake", "symbolic")}


def case_torch_func(step_count):
    model, optimizer, loader = create_training(step_count)
    parameters = dict(model.named_parameters())

    def compute_sample_loss(weights, inputs, targets):
        return (torch.func.functional_call(model, weights, (inputs,)) - targets).square().mean()

    compute_gradients = torch.func.vmap(
        torch.func.grad(compute_sample_loss), in_dims=(None, 0, 0), randomness="different"
    )

    def run_train_step(batch):
        weights = {name: parameter.detach() for name, parameter in parameters.items()}
        for name, gradients in compute_gradients(weights, *batch).items():
            parameters[name].grad = gradients.mean(dim=0)
        optimizer.step()

    run_steps(run_train_step, loader)
    jacobian = torch.func.jacrev(model.eval())(create_tensors(2)[0])
    return observe_training(model, optimizer) | {"jacobian": compute_digest(jacobian)}
