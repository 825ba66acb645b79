from pathlib import Path

import pytest

from pocketgraph.devices import builtin_names, load_profile, parse_profile
from pocketgraph.schema.errors import Error


def test_builtin_profiles_have_the_promised_processors() -> None:
    assert builtin_names() == ("host", "microcontroller", "phone")
    host, small, phone = map(load_profile, builtin_names())
    assert (list(host.accelerators), list(small.accelerators), list(phone.accelerators)) == (
        [],
        ["npu"],
        ["npu", "gpu"],
    )
    sizes = [(npu.macs_per_cycle, npu.sram_kib, npu.dram_bytes_per_cycle) for npu in (phone.npu, small.npu) if npu]
    assert sizes == [(2048, 2048, 16), (256, 384, 8)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_extends_a_builtin_whatever_editor_saved_it(tmp_path: Path, encoding: str) -> None:
    path = tmp_path / "mine.toml"
    path.write_bytes('base = "phone"\r\ngpu = false\r\n[npu]\r\nsram_kib = 256\r\n'.encode(encoding))
    profile = load_profile(path)
    assert profile.npu is not None
    assert (profile.name, profile.gpu, profile.npu.sram_kib, profile.npu.macs_per_cycle) == ("mine", None, 256, 2048)


def test_a_profile_survives_being_written() -> None:
    text = (
        'base = "phone"\nname = "a \\"b\\" 😀\\n\\u007f"\n[plugins."my dsp"]\nlaunch_us = 1e-3\ntransfer_gb_per_s = 2'
    )
    for profile in (parse_profile(text), *map(load_profile, builtin_names())):
        assert parse_profile(profile.to_toml()) == profile


def test_ops_and_types_are_globs() -> None:
    gpu = parse_profile('base = "phone"\n[gpu]\nexclude_ops = ["*pool*"]\ntypes = ["float*"]').accelerators["gpu"]
    assert [gpu.has_op(name) for name in ("add", "max_pool")] == [True, False]
    assert [gpu.has_type(name) for name in ("float16", "int8")] == [True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "phone"\n[npu]\nsram_kb = 1', "unknown key 'sram_kb' in [npu]; try 'sram_kib'"),
        ('base = "phone"\n[NPU]', "try 'npu'"),
        ('base = "phone"\nsram_kib = 1', "it belongs under [npu]"),
        ('[cpu]\nbase = "phone"', "it belongs above the first table"),
        ('base = "phome"', "try 'phone'"),
        ("base = [1]", "is not a built-in device"),
        ('base = "phone"\n[npu]\nsram_kib = 0', "sram_kib in [npu] must be a whole number"),
        ('base = "phone"\n[npu]\nsram_kib = true', "must be a whole number"),
        ('base = "phone"\n[cpu]\nop_us = nan', "must be a positive number"),
        ('base = "phone"\n[gpu]\nops = "add"', "must be a list of strings"),
        ('base = "phone"\n[gpu]\nexclude_ops = ["sofmax"]', "try 'softmax'"),
        ('base = "phone"\n[gpu]\ntypes = ["flaot32"]', "try 'float32'"),
        ('base = "phone"\nnpu = 3', "npu must be a table"),
        ('base = "host"\n[npu]\nsram_kib = 1', "[npu] lacks launch_us"),
        ('base = "host"\n[plugins.gpu]', "name of a built-in delegate"),
        ("", "there is no [cpu] table"),
        ("base = phone", "not valid TOML"),
        ('base = "phone"\ngpu\xa0= false', '(at line 2, column 4): "gpu\\xa0= false"'),
    ],
)
def test_a_bad_file_is_named_with_the_way_out(tmp_path: Path, text: str, message: str) -> None:
    path = tmp_path / "bad.toml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(Error) as caught:
        load_profile(path)
    assert message in str(caught.value)
    assert "bad.toml" in str(caught.value)


def test_a_missing_device_is_named(tmp_path: Path) -> None:
    with pytest.raises(Error, match="try 'microcontroller'"):
        load_profile("microcontroler")
    with pytest.raises(Error, match=r"cannot read .*gone\.toml"):
        load_profile(tmp_path / "gone.toml")
