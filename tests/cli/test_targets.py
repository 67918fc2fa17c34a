import json

from kernelfarm.runtime.targets.tags import TAGS
from support.lab import kernelfarm


def test_every_tag_is_listed():
    first_words = {line.split(" ")[0] for line in kernelfarm("targets").stdout.splitlines()}
    assert first_words >= {"native", *TAGS}


def test_one_target_is_described():
    (target,) = json.loads(kernelfarm("targets", "raspberry-pi-5", "--json").stdout)["targets"]
    assert (target["cpu"], target["vector_bytes"], target["l2_bytes"]) == ("cortex-a76", 16, 512 << 10)
    assert "cortex-a76" in kernelfarm("targets", "raspberry-pi-5").stdout


def test_a_mistyped_target_gets_the_nearest_names():
    result = kernelfarm("targets", "gravitron3")
    assert result.returncode == 1 and "Did you mean graviton3" in result.stderr
