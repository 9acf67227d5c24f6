"""Training methods, by the names that `--method` takes."""

from qcompile.methods.admm import ADMM
from qcompile.methods.auxiliary import Aux, DeepSupervision
from qcompile.methods.base import Claims, Float, Method, QuantizingMethod, Site, Training
from qcompile.methods.binary import BNN, BWN, HWGQ, XNOR, BiReal, GroupNet, ReActNet
from qcompile.methods.cibcnn import CIBCNN
from qcompile.methods.distill import Distill
from qcompile.methods.ebc import EBC
from qcompile.methods.lsq import LSQ
from qcompile.methods.mean_field import BC, PGD, PICM, PMF, ProxQuant
from qcompile.methods.multibit import QIL, TTQ, TWN, DoReFa, Int8, LQNet

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        *(Float, BNN, BWN, XNOR, BiReal, ReActNet, GroupNet, HWGQ),
        *(TWN, TTQ, DoReFa, LQNet, QIL, LSQ, Int8),
        *(PMF, PGD, PICM, BC, ProxQuant, ADMM),
        *(CIBCNN, EBC, Aux, DeepSupervision, Distill),
    )
}

__all__ = ["METHODS", "Claims", "Method", "QuantizingMethod", "Site", "Training"]
