"""Refuses the save of a transformers model that was given packed layers by hand.

Its config would not describe them, so transformers would load the checkpoint with random weights
in their place. Such a model's only word to a layer is the request for its `state_dict`, so the
layer looks at who is asking.
"""

import inspect
import traceback

from tilewright.torch._models.dense import loaded_class
from tilewright.torch._models.foreign_settings import OUR_METHOD


def refuse_unaware_save() -> None:
    if (base := loaded_class("transformers.modeling_utils", "PreTrainedModel")) is None:
        return
    save = inspect.unwrap(base.save_pretrained).__code__
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is not save:
            continue
        from tilewright.torch._models.names import saves_only_adapter  # It imports transformers.

        model = frame.f_locals["self"]
        quantizer = getattr(model, "hf_quantizer", None)
        is_aware = (
            quantizer is not None and quantizer.quantization_config.quant_method == OUR_METHOD
        )
        if not is_aware and not saves_only_adapter(model):
            raise ValueError(
                f"save_pretrained: this {type(model).__name__} does not know that it holds packed "
                'layers, so its config would omit them; call quantize_(model, keep="*") first'
            )
