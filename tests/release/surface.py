"""Descriptions of the public surface as plain data. This file also ran against release e75f009, to record its own."""

import inspect

import reelwright
from reelwright import attention
from reelwright.cli.main import commands

PARSING = ("default", "required", "nargs", "multiple", "envvar", "is_flag")


def flags():
    """For each spelling of each flag or argument, like "generate --seed": how it is parsed."""
    found = {}
    for command_name, command in {"reelwright": commands, **commands.commands}.items():
        for parameter in command.params:
            facts = parameter.to_info_dict()
            described = {key: facts[key] for key in PARSING if facts.get(key) is not None}
            described["type"] = facts["type"]["name"]
            for spelling in [*parameter.opts, *parameter.secondary_opts]:
                found[f"{command_name} {spelling}"] = described
    return found


def signatures():
    """The parameters of each public callable, with their defaults and without their annotations."""
    callables = {
        "generate": reelwright.generate,
        "pay_attention": reelwright.pay_attention,
        "pay_attention_packed": reelwright.pay_attention_packed,
        "WanTransformer.from_state_dict": reelwright.WanTransformer.from_state_dict,
        "WanTransformer.forward": reelwright.WanTransformer.forward,
        "attention.Backend": attention.Backend,
        "attention.Options": attention.Options,
    }
    return {name: _parameters(function) for name, function in callables.items()}


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [f"{each.kind.description} {each.replace(annotation=each.empty)}" for each in parameters]
