"""Columns for what was read from sentences and the audit log, and the tie of a state to its times."""

from django.db import migrations, models
from django.db.models import F, Q


class Migration(migrations.Migration):
    dependencies = [
        ("reservations", "0002_overlap_guard"),
    ]

    operations = [
        migrations.AddField(
            model_name="device",
            name="missing",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="device",
            name="waiting_code",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="host",
            name="protocol",
            field=models.PositiveIntegerField(db_default=1, default=1),
        ),
        migrations.AddField(
            model_name="notice",
            name="cause",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="reservation",
            name="changed",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="reservation",
            name="warned_outages",
            field=models.JSONField(blank=True, db_default=[], default=list),
        ),
        migrations.AlterField(
            model_name="reservation",
            name="end_reason",
            field=models.CharField(blank=True, max_length=16),
        ),
        migrations.AddConstraint(
            model_name="reservation",
            constraint=models.CheckConstraint(
                name="reservation_state_fits",
                condition=Q(state="waiting", end_reason="", start__isnull=True, end__isnull=True)
                | Q(start__isnull=False, end__isnull=False)
                & (
                    Q(state__in=("waiting", "scheduled", "active"), end_reason="", start__lt=F("end"))
                    | Q(state="ended", end_reason__gt="", start__lte=F("end"))
                ),
            ),
        ),
    ]
