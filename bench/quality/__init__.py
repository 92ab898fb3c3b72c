"""How good the adaptations and the advice are, on real vectors and held-out data, each beside its plain baseline."""

from bench.quality import advice, alignment, axis, certainty, imputing, retrofitting, senses
from bench.quality.lab import Lab

PARTS = {
    "senses": senses.run,
    "impute": imputing.run,
    "retrofit": retrofitting.run,
    "axis": axis.run,
    "certainty": certainty.run,
    "align": alignment.run,
    "advise": advice.run,
}


def run(cluster, folder, parts, words, vectors):
    with Lab.open(cluster, folder, words, vectors) as lab:
        for name, part in PARTS.items():
            if name in parts:
                part(lab)
