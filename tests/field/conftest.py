"""Situations that have broken other trainers and tuners, each with the answer that hpsearch must give."""

import pytest


@pytest.fixture(autouse=True)
def in_every_case(empty_folder_without_gpus):
    """A conftest cannot set pytestmark."""
