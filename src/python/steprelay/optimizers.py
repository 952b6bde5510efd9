"""Saves an optimizer as a state update, and restores it. Each framework is imported on first use.

A `state` is whatever `load_state` takes: an update, a frame's file, a sink, or a `State`.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, SupportsIndex

from ._errors import Refused
from ._hdf5 import export_hdf5
from ._state import State, load_state

if TYPE_CHECKING:
    from ._relay import Relay

__all__ = [
    "State",
    "export_hdf5",
    "load_state",
    "restore_keras",
    "restore_torch",
    "save_keras",
    "save_torch",
]


def _mismatch(state: State, saved: object, given: object) -> Refused:
    return Refused(
        f"the state of step {state.step} has {saved}, but {given}; build the model and the "
        "optimizer as they were when it was saved",
        reason="shape",
    )


def _check_class(state: State, optimizer: object) -> None:
    saved, given = state.config["class_name"], type(optimizer).__name__
    if saved != given:
        raise _mismatch(state, f"the optimizer {saved}", f"this one is {given}")


def _check_shapes(state: State, what: str, saved: list[Any], given: list[Any]) -> None:
    if len(saved) != len(given):
        raise _mismatch(state, f"{len(saved)} {what}s", f"the optimizer has {len(given)}")
    for index, (old, new) in enumerate(zip(map(tuple, saved), map(tuple, given))):
        if old != new:
            raise _mismatch(state, f"the shape {old} for {what} {index}", f"here it is {new}")


def _load_saved_by(framework: str, source: Any) -> State:
    state = load_state(source)
    described = "class_name" in state.config and "config" in state.config
    if not described or ("torch" in state.config) != (framework == "torch"):
        raise Refused(
            f"the state of step {state.step} was not saved by save_{framework}; read it with "
            "load_state"
        )
    return state


def _variables(optimizer: Any) -> list[Any]:
    # A method before Keras 3.
    return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)


def save_keras(relay: Relay, step: SupportsIndex, optimizer: Any) -> None:
    """Pushes the optimizer's class name, config and variables."""
    relay.push_state(step, config=optimizer, weights=_variables(optimizer))


def _make_keras(state: State, custom_objects: dict[str, Any] | None) -> Any:
    import keras

    config = {key: copy.deepcopy(state.config[key]) for key in ("class_name", "config")}
    try:
        return keras.optimizers.deserialize(config, custom_objects=custom_objects)
    except (TypeError, ValueError) as cause:
        raise Refused(
            f"Keras cannot make the optimizer {config['class_name']} ({cause}); give its classes "
            "in custom_objects, or make it yourself and give it as optimizer"
        ) from cause


def restore_keras(
    state: Any, model: Any, *, optimizer: Any = None, custom_objects: dict[str, Any] | None = None
) -> Any:
    """Returns the saved optimizer, built for `model`: a model, or a list of its variables.

    If `optimizer` is given, that one gets the saved variables and keeps its own config.
    """
    saved = _load_saved_by("keras", state)
    if optimizer is None:
        optimizer = _make_keras(saved, custom_objects)
    _check_class(saved, optimizer)
    # One that was saved before its first step has no variables for the model's.
    if not getattr(optimizer, "built", False) and len(_variables(optimizer)) < len(saved.weights):
        optimizer.build(list(getattr(model, "trainable_variables", model)))
    variables = _variables(optimizer)
    arrays = [array for _, array in saved.weights]
    _check_shapes(saved, "variable", [a.shape for a in arrays], [v.shape for v in variables])
    # Not set_weights, which leaves out the inner optimizer of a LossScaleOptimizer.
    for variable, array in zip(variables, arrays):
        variable.assign(array.copy())
    return optimizer


def _parameter_shapes(optimizer: Any) -> list[list[int]]:
    return [list(each.shape) for group in optimizer.param_groups for each in group["params"]]


def save_torch(relay: Relay, step: SupportsIndex, optimizer: Any, **others: Any) -> None:
    """Pushes the state dicts of the optimizer and of `others`, such as `scheduler=...`."""
    from ._torch_state import pack

    weights: list[tuple[str, Any]] = []
    config = {
        "class_name": type(optimizer).__name__,
        "config": pack(optimizer.state_dict(), "optimizer", weights),
        "torch": {
            "version": 1,
            "shapes": _parameter_shapes(optimizer),
            "others": {name: pack(it.state_dict(), name, weights) for name, it in others.items()},
        },
    }
    relay.push_state(step, config=config, weights=weights)


def restore_torch(state: Any, optimizer: Any, **others: Any) -> None:
    """Loads what `save_torch` pushed into an optimizer and `others` that were made as then."""
    from ._torch_state import unpack

    saved = _load_saved_by("torch", state)
    about = saved.config["torch"]
    if about["version"] != 1:
        raise Refused("a later release of steprelay saved this state; upgrade the package")
    _check_class(saved, optimizer)
    _check_shapes(saved, "parameter", about["shapes"], _parameter_shapes(optimizer))
    if others.keys() - about["others"].keys():
        raise _mismatch(saved, f"{list(about['others'])} beside it", f"{list(others)} were given")
    state_dict = unpack(saved.config["config"], saved.weights)
    groups = [len(group["params"]) for group in state_dict["param_groups"]]
    if groups != (given := [len(group["params"]) for group in optimizer.param_groups]):
        raise _mismatch(saved, f"parameter groups of the sizes {groups}", f"here they are {given}")
    optimizer.load_state_dict(state_dict)
    for name, other in others.items():
        other.load_state_dict(unpack(about["others"][name], saved.weights))
