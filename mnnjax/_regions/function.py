"""A jaxpr's parts, which can be cut and rebuilt alike on every release of JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from mnnjax._jaxpr.jaxprs import Equation, bind, open_jaxpr, scan_counts

Variable = Any  # or in a list of operands, a `Literal`
LOOPS = ("scan", "while")


def variables(atoms: Sequence[Any]) -> list[Variable]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """It has no constants of its own: those are its first inputs."""

    inputs: tuple[Variable, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Variable, ...]

    def __repr__(self) -> str:
        return f"Function({len(self.equations)} equations)"

    @classmethod
    def of(cls, closed: Any) -> tuple["Function", list[Any]]:
        """Without the equations that nothing needs, and with its constants."""
        jaxpr, constants = open_jaxpr(closed)
        needed, live = set(variables(jaxpr.outvars)), []
        for eqn in reversed(jaxpr.eqns):
            if eqn.effects or needed.intersection(eqn.outvars):
                needed.update(variables(eqn.invars))
                live.append(eqn)
        function = cls((*jaxpr.constvars, *jaxpr.invars), tuple(live[::-1]), tuple(jaxpr.outvars))
        return function, list(constants)

    def run(self, *arguments: Any, step: Callable[[Equation, list[Any]], Sequence[Any]] = bind) -> list[Any]:
        env = dict(zip(self.inputs, arguments, strict=True))
        for eqn in self.equations:
            env.update(zip(eqn.outvars, step(eqn, read(eqn.invars, env)), strict=True))
        return read(self.outputs, env)


def read(atoms: Sequence[Variable], env: dict[Variable, Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def inner_jaxprs(eqn: Equation) -> list[Any]:
    """Of a loop or a `cond`."""
    names = {"scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"]}.get(eqn.primitive.name, [])
    return [*(eqn.params[name] for name in names), *eqn.params.get("branches", ())]


def invariants(eqn: Equation) -> list[range]:
    """For each inner jaxpr, the operands that are its first inputs and the same in every step."""
    if eqn.primitive.name == "scan":
        return [range(scan_counts(eqn)[0])]
    if eqn.primitive.name == "while":
        first = eqn.params["cond_nconsts"]
        return [range(first), range(first, first + eqn.params["body_nconsts"])]
    return [range(1, len(eqn.invars))] * len(eqn.params["branches"])


def rebuilt(eqn: Equation, operands: Sequence[Any], bodies: Sequence[Callable[..., list[Any]]]) -> list[Any]:
    """Runs a loop or a `cond`, with these functions in place of its inner jaxprs."""
    fixed = [[operands[at] for at in own] for own in invariants(eqn)]
    if eqn.primitive.name == "cond":
        return jax.lax.switch(operands[0], bodies, *operands[1:])
    rest = list(operands[sum(map(len, fixed)) :])
    if eqn.primitive.name == "while":
        test, body = bodies
        return jax.lax.while_loop(lambda c: test(*fixed[0], *c)[0], lambda c: body(*fixed[1], *c), rest)
    carries = scan_counts(eqn)[1]

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = bodies[0](*fixed[0], *carry, *slices)
        return results[:carries], results[carries:]

    options = {name: eqn.params[name] for name in ("length", "reverse")}
    carry, stacked = jax.lax.scan(step, rest[:carries], rest[carries:], **options)
    return carry + stacked


def has_bodies(eqn: Equation) -> bool:
    """Whether `rebuilt` can run it. Not so after `vmap` gave a loop a test for each item."""
    if eqn.primitive.name == "while":
        return not open_jaxpr(eqn.params["cond_jaxpr"])[0].outvars[0].aval.ndim
    return eqn.primitive.name == "scan" or (
        eqn.primitive.name == "cond" and eqn.params.get("branches_platforms") is None
    )
