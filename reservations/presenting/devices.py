"""The devices that pages show, and what they call them."""

import functools

from django.db.models import QuerySet

from labcore.device_models import short_model, tpu_generation
from reservations.models import Device


def devices_in_service() -> QuerySet[Device]:
    return Device.objects.in_service().in_order().select_related("host")


@functools.cache
def model_request(kind: str, model: str) -> str:
    """The request for a model, short of its count."""
    return f"{kind}:{short_model(model) if kind == 'gpu' else tpu_generation(model)}"


def model_text(device: Device) -> str:
    return device.model if device.kind == "gpu" else f"TPU {device.model}"
