"""The models in notebooks/."""

import pytest

for module in ("huggingface_hub", "jinja2", "transformers"):
    pytest.importorskip(module)
