"""The options are one list, which the public functions, the type checker and the command all follow."""

import inspect
from typing import get_type_hints

import kernelfarm as kf
import pytest
from kernelfarm.cli.tune import command
from kernelfarm.tuner.settings import OPTIONS, Options, Settings
from support.tuning import doubling


def test_a_type_checker_sees_the_same_options_as_a_run():
    hints = get_type_hints(Settings)
    assert get_type_hints(Options) == {name: hints[name] for name in OPTIONS}


@pytest.mark.parametrize("function", [kf.tune, kf.tune_all])
def test_the_signature_shows_every_option_with_its_default(function):
    parameters = inspect.signature(function).parameters
    assert {name: parameters[name].default for name in OPTIONS} == {
        name: getattr(Settings(), name) for name in OPTIONS
    }


def test_every_parameter_of_tune_is_documented():
    _, *names = inspect.signature(kf.tune).parameters
    assert [name for name in names if f" {name}: " not in kf.tune.__doc__] == []


def test_the_command_has_every_option_that_is_not_a_python_object():
    assert OPTIONS.keys() - inspect.signature(command).parameters.keys() == {"space", "builder", "runner"}


@pytest.mark.parametrize("name", ["trails", "keys", "weights", "options"])
def test_tune_refuses_a_keyword_that_is_not_its_own(name):
    with pytest.raises(TypeError, match=rf"^tune\(\) got an unexpected keyword argument '{name}'"):
        kf.tune(doubling(), **{name: None})


def test_tune_all_refuses_a_keyword_that_is_not_its_own():
    with pytest.raises(TypeError, match=r"^tune_all\(\) got an unexpected keyword argument 'key'"):
        kf.tune_all([doubling()], key="pi")
