"""A model's local functions: which calls can be followed, and how attributes reach a function's nodes."""

from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto

from verify._catalogue import error, warning
from verify._model.scope import FunctionKey, Scope, domain_of
from verify._protos import as_text, nested_nodes
from verify._schemas import NEWEST_OPSET, find_schema, op_names

MAX_EXPANDED_NODES = 250_000

error("function.repeated", [], "No two local functions have the same domain, name and overload.")
error("function.recursion", [], "No local function calls itself, directly or through others.")
error("function.call", [], "A call has no more inputs or outputs than its function.")
error("function.attribute", [], "An attribute refers only to one that the function around it declares.")
error("function.opset", [], "An op in a function has the same version at the function's opset and at the model's.")
warning("model.unchecked", [], "The whole model is within the limits of the check.")


def function_key(function: FunctionProto) -> FunctionKey:
    return domain_of(function), as_text(function.name), as_text(function.overload)


def call_key(node: NodeProto) -> FunctionKey | None:
    """The function that a node would call. A standard op calls none."""
    domain, op = domain_of(node), as_text(node.op_type)
    return None if not domain and op in op_names() else (domain, op, as_text(node.overload))


def function_label(key: FunctionKey) -> str:
    domain, name, overload = key
    return (f"{domain}.{name}" if domain else name) + (f":{overload}" if overload else "")


def register_functions(scope: Scope, model: ModelProto) -> None:
    """Lists the functions, and marks those whose expansion would never end or take too long."""
    run = scope.run
    for function in model.functions:
        if (key := function_key(function)) in run.functions:
            fix = "Remove one, or give it an overload."
            scope.report(function_label(key), "function.repeated", "The function is defined twice.", fix)
            run.unfollowed.add(key)
        run.functions.setdefault(key, function)
    if not run.functions:
        return

    calls = {key: [call_key(node) for node in nested_nodes(function.node)] for key, function in run.functions.items()}
    callees = {key: [callee for callee in nodes if callee in calls] for key, nodes in calls.items()}
    sizes: dict[FunctionKey | None, int] = {}
    try:
        for key in TopologicalSorter(callees).static_order():
            sizes[key] = min(sum(1 + sizes.get(callee, 0) for callee in calls[key]), 2**62)
    except CycleError as cycle:
        labels = [function_label(key) for key in reversed(cycle.args[1])]
        problem = f"The function calls itself: {' -> '.join(labels):.300}."
        scope.report(labels[0], "function.recursion", problem, "Write the recursion as a Loop.")
        run.unfollowed.update(calls)
        return
    called = {callee for nodes in calls.values() for callee in nodes}
    roots = [call_key(node) for node in nested_nodes(model.graph.node)]
    expanded = sum(sizes.get(key, 0) for key in [*roots, *(calls.keys() - called - set(roots))])
    if expanded - sum(map(len, calls.values())) > MAX_EXPANDED_NODES:
        problem = f"The calls of local functions add more than {MAX_EXPANDED_NODES:,} nodes."
        scope.report("model", "model.unchecked", problem, "Each function is checked once, without its inputs' types.")
        run.unfollowed.update(calls)


def check_call(scope: Scope, path: str, node: NodeProto, function: FunctionProto) -> bool:
    """Whether the call fits its function."""
    for side, given, formal in (("inputs", node.input, function.input), ("outputs", node.output, function.output)):
        if len(given) > len(formal):
            problem = f"The call has {len(given)} {side}, but the function {function.name!r} has {len(formal)}."
            scope.report(path, "function.call", problem, f"Leave out the extra {side}.")
            return False
    return True


def check_function_opset(scope: Scope, path: str, op: str) -> None:
    own, outer = scope.opsets[""], scope.run.opsets.get("", 0)
    if 1 <= outer <= NEWEST_OPSET and find_schema(op, own) is not find_schema(op, outer):
        problem = f"{op} differs between the function's opset {own} and the model's opset {outer}."
        scope.report(path, "function.opset", problem, "Import one opset in both.", once=(own, outer))


def bound_attributes(scope: Scope, path: str, node: NodeProto) -> list[tuple[str, AttributeProto]] | None:
    """A node's attributes, with the call's in place of references. None if one of them is not known."""
    bound = []
    for attribute in node.attribute:
        name, source, function = as_text(attribute.name), attribute.ref_attr_name, scope.function
        if not source:
            bound.append((name, attribute))
            continue
        if not function or source not in [*function.attribute, *(own.name for own in function.attribute_proto)]:
            problem = f"{name} refers to the attribute {source!r}, which no function around it declares."
            scope.report(path, "function.attribute", problem, "Declare it in the function, or give a value.")
            return None
        # A graph that is passed in is checked at the call, where its outer names are.
        if scope.arguments is None or attribute.type == AttributeProto.GRAPH:
            return None
        if argument := scope.arguments.get(as_text(source)):
            bound.append((name, argument))
    return bound
