"""The rows of the papers' ablation tables, as changes to a config's `model` section."""

import types
from collections.abc import Mapping

ABLATIONS: Mapping[str, Mapping[str, Mapping[str, object]]] = types.MappingProxyType(
    {
        "V2Depth": {  # Table 5
            "idp": {"stages": 0},
            "tnf": {"temporal": True, "attention": False},
            "vvf": {"view_loss": "mse", "attention": False},
            "vvf_cl": {"attention": False},
            "vvf_3dva": {"view_loss": "mse"},
            "full": {},
        },
        "PMPNet": {  # Table IV
            "baseline": {"movement": False, "window": False},
            "window": {"movement": False},
            "movement": {"window": False},
            "full": {},
        },
    }
)
