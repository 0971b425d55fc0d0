"""Everything that ``register()`` replaces in transformers and PEFT, where they have no hook, and the reason for each.

A replacement takes the original method first. For a model that does not ask for ep_ops, it leaves the work to that.
"""

from transformers import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer

from ep_ops.integrations._fallbacks import warn
from ep_ops.integrations.transformers import _selection
from ep_ops.integrations.transformers._fp8 import Fp8Quantizer
from ep_ops.integrations.transformers._mxfp4 import Mxfp4Quantizer
from ep_ops.lowering.torch_private.patches import wrap


def apply_patches() -> None:
    # transformers accepts our name for any model, though only the modules of its experts interface read it.
    wrap(PreTrainedModel, "post_init", _selection.post_init)
    # A quantizer may replace the experts, after that check, by modules that are outside the interface.
    wrap(HfQuantizer, "preprocess_model", _selection.preprocess_model)
    # A switch needs the same check. transformers also skips a user's subclass, without an error.
    wrap(PreTrainedModel, "set_experts_implementation", _selection.set_experts_implementation)
    # transformers' own quantizers misread some FP8 scales, and keep MXFP4 packed only for their own kernels.
    AUTO_QUANTIZER_MAPPING.update(fp8=Fp8Quantizer, mxfp8=Fp8Quantizer, mxfp4=Mxfp4Quantizer)

    try:
        from peft.tuners.lora import LoraModel, layer
    except ImportError:  # a PEFT that is absent, or cannot be imported, has no adapters to run
        return
    if not hasattr(getattr(layer, "ParamWrapper", None), "_activate_lora"):
        warn(
            "this PEFT has no ParamWrapper._activate_lora, so it adds LoRA to the experts' whole weights in each call."
        )
        return
    from ep_ops.integrations.transformers import _peft

    # PEFT adds the full-size update to the weight in each call. Our GEMMs take the two factors.
    wrap(layer.ParamWrapper, "_activate_lora", _peft.activate_lora)
    # Each rank draws its own random factors, but under expert parallelism they are copies of one adapter.
    wrap(layer.ParamWrapper, "update_layer", _peft.update_layer)
    # PEFT merges and drops adapters layer by layer, so a failure at packed experts would lose the earlier ones.
    wrap(LoraModel, "_check_merge_allowed", _peft.check_merge_allowed)
