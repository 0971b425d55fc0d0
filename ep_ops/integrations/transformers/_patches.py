"""Everything that ``register()`` replaces in transformers and PEFT, where they have no hook, and the reason for each.

A replacement takes the original method first. For a model that does not ask for ep_ops, it leaves the work to that.
"""

from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.quantizers.base import HfQuantizer

from ep_ops.integrations._fallbacks import warn
from ep_ops.integrations.transformers import _selection
from ep_ops.integrations.transformers._checkpoints import hooks, load, save
from ep_ops.lowering.torch_private.patches import wrap


def apply_patches() -> None:
    # transformers accepts our name for any model, though only the modules of its experts interface read it.
    wrap(PreTrainedModel, "post_init", _selection.post_init)
    # A quantizer may replace the experts, after that check, by modules that are outside the interface.
    wrap(HfQuantizer, "preprocess_model", _selection.preprocess_model)
    # A switch needs the same check. transformers also skips a user's subclass, without an error.
    wrap(PreTrainedModel, "set_experts_implementation", _selection.set_experts_implementation)
    # register_quantizer chooses by the checkpoint alone, so it would also take over models that do not ask for ep_ops.
    wrap(modeling_utils, "get_hf_quantizer", hooks.get_hf_quantizer)
    # That function is not told where the checkpoint is, and ModelOpt may describe it in a file beside the config.
    wrap(PreTrainedModel, "from_pretrained", hooks.from_pretrained)
    # A quantizer cannot choose which tensors transformers reads. It would keep the files mapped, and stack all experts.
    wrap(PreTrainedModel, "_load_pretrained_model", hooks.load_pretrained_model)
    # transformers reads a GGUF file for its config before any quantizer exists, and its errors do not name the file.
    wrap(PreTrainedConfig, "_get_config_dict", hooks.get_config_dict)
    # Experts may be packed after loading, so these two cannot be left to a quantizer.
    wrap(PreTrainedModel, "save_pretrained", save.save_pretrained)
    wrap(PreTrainedModel, "get_memory_footprint", load.get_memory_footprint)

    try:
        from peft.tuners.lora import LoraModel, layer
    except ImportError:  # a PEFT that is absent, or cannot be imported, has no adapters to run
        return
    if not hasattr(getattr(layer, "ParamWrapper", None), "_activate_lora"):
        warn(
            "this PEFT has no ParamWrapper._activate_lora, so it adds LoRA to the experts' whole weights in each call."
        )
        return
    from ep_ops.integrations.transformers import _merging, _peft

    # PEFT adds the full-size update to the weight in each call. Our GEMMs take the two factors.
    wrap(layer.ParamWrapper, "_activate_lora", _peft.activate_lora)
    # Each rank draws its own random factors, but under expert parallelism they are copies of one adapter.
    wrap(layer.ParamWrapper, "update_layer", _peft.update_layer)
    # PEFT merges by adding to the whole weight in place, which neither a packed weight nor a sharded one allows.
    wrap(layer.ParamWrapper, "merge", _merging.merge)
    wrap(layer.ParamWrapper, "unmerge", _merging.unmerge)
    # PEFT merges and drops adapters layer by layer, so a failure at later experts would lose the earlier ones.
    wrap(LoraModel, "_check_merge_allowed", _merging.check_merge_allowed)
