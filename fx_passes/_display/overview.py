"""Everything that the passes can tell of a graph, for those who only show it."""

from typing import Literal, NamedTuple

from torch.fx import GraphModule, Node

from fx_passes._analysis.sizes.inferred import Inferred
from fx_passes._passes.infer import Specs, analyses, inferences
from fx_passes._passes.proofs import Proofs
from fx_passes._passes.verify import Finding, findings_in

Status = Literal["kept", "proved", "failing"]


class Survey(NamedTuple):
    inferred: dict[Node, Inferred]
    status: dict[Node, Status]  # of every guard, and of each operator whose shapes cannot fit
    findings: list[Finding]


def survey(traced: GraphModule, specs: "Specs | None" = None) -> Survey:
    """`specs` guard nothing, so they show shapes and faults but prove no guard."""
    found = analyses(traced, specs)
    findings, proofs = findings_in(traced, found), Proofs(traced)
    proved = proofs.proved()
    status: dict[Node, Status] = {}
    for node in proofs.guards:
        status[node] = "proved" if node in proved else "kept"
    for finding in findings:
        if finding.severity == "error":
            status[finding.node] = "failing"
    return Survey(inferences(found[0]), status, findings)
