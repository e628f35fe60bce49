"""The stock optimizers whose step a rule can take over, when `quantize_optimizer_` converts them."""

from typing import Any, NamedTuple

from lowbit import compat
from lowbit.optim.params import Group
from lowbit.optim.step.rule import Rule


class Replacement(NamedTuple):
    rule_class: type[Rule]
    implied_options: Group

    def rule(self, group: Group) -> Rule:
        return self.rule_class.of(self.implied_options | group)


_replacements: dict[type, Replacement] = {}


def replaces_step_of(stock_class: type, rule_class: type[Rule], **implied_options: Any) -> None:
    """`implied_options` are those that the rule reads and that the stock class may leave out of its groups."""
    _replacements[stock_class] = Replacement(rule_class, implied_options)


def replacement_for(cls: type) -> Replacement | None:
    """A subclass has its base's, unless it has a `step` of its own."""
    bases = (base for base in cls.__mro__ if base in _replacements)
    return next((_replacements[base] for base in bases if compat.own_step(base) is compat.own_step(cls)), None)
