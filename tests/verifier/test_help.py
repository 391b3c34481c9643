"""What `help()` shows for the verifier, its strategies, `summary` and `draw`."""

import doctest
import inspect

import pytest

import builder
import verify
from verify import strategies

MAIN = [verify.check, builder.summary, builder.draw]
PUBLIC = [*(getattr(module, name) for module in (verify, strategies) for name in module.__all__), builder.Summary]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_every_public_name_has_a_docstring(public):
    assert public.__doc__
    for name, member in vars(public).items():
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            assert member.__doc__, name


@pytest.mark.parametrize("function", MAIN, ids=lambda function: function.__name__)
def test_the_main_functions_list_their_arguments_and_have_an_example_that_runs(function):
    text = inspect.getdoc(function)
    headings = [line for line in text.splitlines() if line.endswith(":") and not line.startswith(" ")]
    assert headings == ["Args:", "Returns:", "Raises:", "Example:"]
    assert all(f"\n    {name}: " in text for name in inspect.signature(function).parameters)

    example = doctest.DocTestParser().get_doctest(text, {}, function.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
