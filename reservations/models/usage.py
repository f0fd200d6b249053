from django.db import models

from reservations.models.hosts import Device
from reservations.models.reservations import Reservation


class Sample(models.Model):
    """How a booked device was used over `seconds` from `at`. Null figures are unknown, not zero."""

    device = models.ForeignKey(Device, models.CASCADE, related_name="+")
    reservation = models.ForeignKey(Reservation, models.CASCADE, related_name="samples")
    at = models.DateTimeField(db_index=True)
    seconds = models.FloatField()
    used_seconds = models.FloatField(null=True, blank=True)
    busy_percent = models.FloatField(null=True, blank=True)
    memory_used_mb = models.BigIntegerField(null=True, blank=True)
    hourly = models.BooleanField(default=False)  # Rolled up: the mean utilisation and peak memory of an hour.

    class Meta:
        indexes = [models.Index(fields=["at"], condition=models.Q(hourly=False), name="sample_detailed")]
