"""The private methods of trl and transformers that tuneproof relies on. Run these first after an upgrade."""

import importlib
import inspect
import pkgutil

import pytest
from transformers import Trainer
from trl import DistillationTrainer, DPOTrainer, GRPOTrainer, SFTTrainer

from tuneproof.workers import trl as backend
from tuneproof.workers.trl import overrides

TRL_TRAINERS = (SFTTrainer, GRPOTrainer, DistillationTrainer, DPOTrainer)
PARAMETERS = {
    (Trainer, "_get_grad_norm"): "model grad_norm",
    **{(trainer, "_save_checkpoint"): "model trial" for trainer in TRL_TRAINERS},
    (GRPOTrainer, "_generate_single_turn"): "prompt_ids images multimodal_fields num_generations has_tool_images",
    (GRPOTrainer, "_calculate_rewards"): "inputs prompts completions completion_ids_list",
    (GRPOTrainer, "_generate_and_score_completions"): "inputs",
    (GRPOTrainer, "_get_per_token_logps_and_entropies"): (
        "model input_ids attention_mask logits_to_keep batch_size compute_entropy compute_aux_loss pixel_values "
        "image_grid_thw num_images pixel_attention_mask spatial_shapes num_tiles image_sizes token_type_ids "
        "mm_token_type_ids image_position_ids sampling_mask"
    ),
    (GRPOTrainer, "_compute_loss"): "model inputs",
    (DistillationTrainer, "_tokenize_prompts"): "prompts",
    (DistillationTrainer, "_generate_single_turn"): "prompt_ids images multimodal_fields has_tool_images",
    (DistillationTrainer, "_generate"): "prompts",
    (DistillationTrainer, "_generate_and_score_completions"): "inputs",
    (DistillationTrainer, "_compute_loss"): "unwrapped_student inputs num_items_in_batch",
    (DPOTrainer, "_prepare_dataset"): "dataset processing_class args dataset_name",
}


def private_names(trainer_class):
    """Return the private names that the class itself defines."""
    return {name for name in vars(trainer_class) if name.startswith("_") and not name.endswith("__")}


def our_trainer_classes():
    """Return every class of tuneproof's that derives from transformers' Trainer, and their bases of tuneproof's."""
    for module in pkgutil.iter_modules(backend.__path__):
        importlib.import_module(f"{backend.__name__}.{module.name}")
    classes, waiting = set(), [Trainer]
    while waiting:
        waiting += (subclasses := waiting.pop().__subclasses__())
        classes.update(base for subclass in subclasses for base in subclass.__mro__)
    return {trainer_class for trainer_class in classes if trainer_class.__module__.startswith("tuneproof.")}


@pytest.mark.parametrize(("trainer", "name"), PARAMETERS, ids=lambda part: getattr(part, "__name__", part))
def test_a_private_method_still_has_its_signature(trainer, name):
    assert list(inspect.signature(getattr(trainer, name)).parameters) == ["self", *PARAMETERS[trainer, name].split()]


def test_every_override_has_its_signature_listed():
    classes = [ours for ours in our_trainer_classes() if ours.__module__ == overrides.__name__]
    assert overrides.GRPOOverrides in classes
    for trainer_class in classes:
        # A class that derives from no trainer of trl's can be combined with any of them.
        is_general = not issubclass(trainer_class, TRL_TRAINERS)
        listed = {name for trainer, name in PARAMETERS if is_general or issubclass(trainer_class, trainer)}
        assert private_names(trainer_class) <= listed


def test_no_class_overrides_a_private_method_outside_that_file():
    trls_names = {name for trainer in TRL_TRAINERS for base in trainer.__mro__ for name in private_names(base)}
    clashes = {
        trainer_class.__name__: private_names(trainer_class) & trls_names
        for trainer_class in our_trainer_classes()
        if trainer_class.__module__ != overrides.__name__
    }
    assert "TreeGRPOTrainer" in clashes and "_compute_loss" in trls_names
    assert {name: methods for name, methods in clashes.items() if methods} == {}
