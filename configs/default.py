"""Every setting, with its default. docs/training.md explains them."""

from ml_collections import ConfigDict

from depthjax.config import model_config


def get_config() -> ConfigDict:
    """V2Depth with a recipe for any dataset."""
    return ConfigDict(
        {
            "num_steps": 20_000,
            "batch_size": 4,  # over all devices and hosts
            "seed": 0,
            "model": model_config("V2Depth"),
            "backbone_weights": "timm/resnet18.tv_in1k",  # a hub repository, a .safetensors file, or "" for none
            "init_from": "",  # a run or an exported file to fine-tune
            "data": {
                "sources": (),  # each DATASET:SOURCE
                "weights": (),  # each source's share of the batches; by default its size
                "image_size": (320, 960),  # height, width
                "pixel_aspect": 0.0,  # fy / fx of the input; 0 stretches the typical frame to fill it
                "split": "train",  # "train:N" is a seeded subset of N frames
                "max_depth": 0.0,  # metres; truth beyond it is ignored; 0 for no limit
                "truth_type": "",  # by default the dataset's first; "none" for stereo pairs alone
                "validation": True,  # hold out about a tenth of the training frames
                "split_dir": "",
            },
            "augment": {"flip": True, "colour": 0.2, "max_zoom": 1.0, "level_zoom": False},
            "loss": {"depth": "log_l1", "gamma": 0.85, "gradient": 0.0, "photometric": 0.0},
            "optimizer": {
                "learning_rate": 3e-4,
                "schedule": "cosine",  # or "step"
                "warmup": 1 / 30,  # a fraction of the run
                "decay_at": (0.3, 0.6, 0.9),  # fractions of the run, for "step"
                "decay_factor": 0.5,
                "clip_norm": 1.0,  # 0 for none
                "b1": 0.9,
                "b2": 0.999,
                "backbone_rate": 1.0,  # the backbone's share of the learning rate; 0 freezes its parameters
            },
            "accumulate": 1,  # micro-batches per step
            "dtype": "auto",  # bfloat16 on accelerators, float32 on CPU
            "parallel": "pmap",  # or "jit"
            "pipeline": "tfds",  # or "memory"
            "tensorboard": True,
            "log_every": 50,
            "checkpoint_every": 1000,
            "keep_checkpoints": 3,
            "max_skipped_steps": 20,  # in a row, before the run stops
            "validation": {"every": 1000, "protocol": "plain", "max_frames": 200},
        }
    )
