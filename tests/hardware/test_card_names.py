"""Names as nvidia-smi, the CUDA driver and rocm-smi print them."""

from itertools import combinations

import pytest

import mmaemu
from mmaemu.hardware.card_names import card_of

REPORTED = {
    "volta": "Quadro GV100, Tesla V100-DGXS-32GB, Tesla V100-FHHL-16GB, Tesla V100-SXM2-32GB-LS, Tesla PG500-216, "
    "GRID V100DX-32Q, GRID V100S-8C, Xavier, NVIDIA Tesla V100 Tensor Core GPU",
    "turing": "GRID T4-16Q, GRID RTX6000P-4Q, GRID RTX8000-48Q, Tesla T10, Quadro RTX 3000 with Max-Q Design, "
    "NVIDIA GeForce RTX 2070 Super with Max-Q Design, NVIDIA CMP 50HX",
    "ampere": "A10-24Q, NVIDIA A10-4Q, NVIDIA A2-16Q, NVIDIA A16-1B, GRID A100X-40C, GRID A100DX-7-80C, "
    "NVIDIA A100-1-5CME, NVIDIA RTXA6000-48Q, NVIDIA A100-SXM4-40GB MIG 1g.5gb+me, NVIDIA A100-PG509-200, "
    "NVIDIA PG506-232, NVIDIA A100X, NVIDIA AX800, NVIDIA A10M, NVIDIA A800 40GB Active, NVIDIA GeForce RTX 2050, "
    "NVIDIA GeForce RTX 3050 OEM, NVIDIA GeForce RTX 3050 6GB Laptop GPU, NVIDIA RTX A2000 Embedded GPU, "
    "NVIDIA CMP 170HX, Orin, Orin (nvgpu), NVIDIA Jetson AGX Orin, Jetson Orin Nano, GA102 [GeForce RTX 3090]",
    "ada": "RTX 1000 Ada Generation Laptop GPU, NVIDIA RTX 500 Ada Generation Laptop GPU, NVIDIA L2, NVIDIA L4-24, "
    "NVIDIA RTX 3500 Ada Generation Embedded GPU, NVIDIA RTX 2000E Ada Generation, NVIDIA RTX 4000 SFF Ada Generation, "
    "NVIDIA RTX 5880 Ada Generation, NVIDIA RTX6000-Ada-48Q, NVIDIA L40S-48C, NVIDIA GeForce RTX 4090 D, "
    "NVIDIA GeForce RTX 3050 A Laptop GPU, NVIDIA GeForce RTX 4070 Laptop GPU",
    "hopper": "NVIDIA H100XM-80C, NVIDIA H100L-1-12C, NVIDIA H200X-141C, NVIDIA H20-96C, NVIDIA H20-3e, NVIDIA H20, "
    "NVIDIA H100 CNX, NVIDIA H800 NVL, NVIDIA GH200 480GB, NVIDIA H200 MIG 1c.3g.71gb, NVIDIA-H100-80GB-HBM3",
    "blackwell": "NVIDIA B300 SXM6 AC, NVIDIA GB300, NVIDIA B200X-1-23CME, NVIDIA GB200-186C, NVIDIA GB300X-7-278C, "
    "NVIDIA Thor, Jetson AGX Thor, sm_110a, sm_101",
    "rtx-blackwell": "NVIDIA RTX PRO 500 Blackwell Generation Laptop GPU, NVIDIA RTX PRO 4000 Blackwell SFF Edition, "
    "NVIDIA RTX PRO 5000 72GB Blackwell, NVIDIA RTX Pro 6000 Blackwell DC-4-96Q, NVIDIA RTX 6000D, "
    "NVIDIA RTX 6000D-2-84C, NVIDIA RTX PRO 6000D Blackwell Workstation Edition, NVIDIA GeForce RTX 5090 D v2, "
    "NVIDIA GeForce RTX 5070 Ti Laptop GPU, NVIDIA GB10",
    "cdna1": "Arcturus GL-XL [Instinct MI100]",
    "cdna2": "AMD Instinct MI250X / MI250, Aldebaran/MI200 [Instinct MI210]",
    "cdna3": "AMD Instinct MI300X HF, AMD Instinct MI308X VF, AMD Instinct MI300X OAM, AMD Instinct MI300A Accelerator",
}


@pytest.mark.parametrize(("preset", "name"), [(key, name) for key in REPORTED for name in REPORTED[key].split(", ")])
def test_a_reported_name_gives_its_architecture(preset, name):
    assert mmaemu.resolve_preset(name).name == preset


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA T1000 8GB",
        "NVIDIA T400",
        "Quadro GP100",
        "GRID P40-24Q",
        "NVIDIA CMP 30HX",
        "Jetson Nano",
        "NVIDIA TITAN Xp",
        "RTX 6000 48GB",
        "RTX 4000 Laptop GPU",
        "NVIDIA Graphics Device",
        "AMD Instinct MI355X VF",
        "AMD Radeon Pro 5500",
    ],
)
def test_cards_without_a_model_and_ambiguous_names_are_refused(name):
    with pytest.raises(ValueError, match="unknown preset"):
        mmaemu.resolve_preset(name)


def test_cards_whose_splits_may_differ_are_told_apart():
    names = [
        *("H100", "H100 PCIe", "H100 NVL", "H100 CNX", "H100 94GB", "H100-80C", "H100XM-80C", "H100XM-1-10C"),
        *("H100 80GB HBM3 MIG 1g.10gb", "H100 80GB HBM3 MIG 1g.20gb", "H100 80GB HBM3 MIG 3g.40gb"),
        *("H200", "H200 NVL", "GH200", "H800", "H20", "H20-3e", "RTX 4090", "RTX 4090 D", "RTX 4090 Laptop GPU"),
        *("RTX 3080", "RTX 3080 12GB", "RTX 4000 Ada", "RTX 4000 SFF Ada", "Orin", "Orin Nano", "Thor", "TITAN V"),
    ]
    assert None not in map(card_of, names)
    assert [pair for pair in combinations(names, 2) if card_of(pair[0]) == card_of(pair[1])] == []


@pytest.mark.parametrize(
    "names",
    [
        ("H100", "h100-sxm5", "NVIDIA H100 80GB HBM3"),
        ("A100", "NVIDIA A100-SXM4-40GB"),
        ("B300", "NVIDIA B300 SXM6 AC"),
        ("RTX 6000 Ada", "NVIDIA RTX 6000 Ada Generation"),
        ("RTX PRO 5000", "NVIDIA RTX PRO 5000 72GB Blackwell"),
    ],
)
def test_the_names_of_one_card_agree(names):
    assert len(set(map(card_of, names))) == 1


@pytest.mark.parametrize("name", [*mmaemu.PRESETS, "Ada Lovelace", "CDNA 3", "sm_90a", "compute_110", "gfx90a:xnack-"])
def test_an_architecture_is_no_card(name):
    assert card_of(name) is None
