"""The error for a checkpoint whose tensors are not those that the model declares."""

from dataclasses import dataclass, field

from stoker.errors import CheckpointError

_MAX_NAMES_SHOWN = 4


@dataclass
class Mismatches:
    """The tensors that have each kind of problem. An entry begins with a tensor's stored name."""

    missing: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)

    def raise_if_any(self) -> None:
        """Raise one error that lists every kind of problem."""
        problems = {
            "missing": self.missing,
            "of the wrong shape": self.misshapen,
            "of a type that Stoker cannot read": self.unreadable,
            "unexpected": self.unexpected,
        }
        lines = []
        for problem, entries in problems.items():
            names = list(dict.fromkeys(entries))  # Several weights may come from one tensor.
            if not names:
                continue
            subject = "tensors are" if len(names) > 1 else "tensor is"
            lines.append(f"{len(names)} {subject} {problem}:")
            lines += [f"  {name}" for name in names[:_MAX_NAMES_SHOWN]]
            if len(names) > _MAX_NAMES_SHOWN:
                lines.append("  ...")
        if lines:
            heading = "The checkpoint's tensors do not match its config.json."
            remedy = "Check that every file comes from the same model, and any --hf-overrides."
            raise CheckpointError("\n".join([heading, *lines, remedy]))
