"""The recipes of the migration page run graphs on the real libraries, and give eager's results."""

import pytest

import torchtrace

NAMES = [
    *("trainer", "trainer_lora", "trainer_resumed", "lightning"),
    *("generate", "generate_static", "pipeline", "encode", "whisper"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_recipe(name):
    import recipes

    assert list(recipes.RECIPES) == NAMES
    runs = recipes.checked(name)
    assert runs and all(stub.kind == "compiled" and not stub.fallbacks for stub in torchtrace.stubs())
