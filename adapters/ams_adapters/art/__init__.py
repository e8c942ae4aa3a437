"""AMS for the trainers of the Adversarial Robustness Toolbox (ART)."""

from ams_adapters.extras import needs_extra

with needs_extra("art"):
    from ams_adapters.art.attachment import with_ams, without_ams

__all__ = ["with_ams", "without_ams"]
