import sys

from autotune.probes.runtime.frames import is_installed, line_of


def test_a_package_of_another_environment_is_no_part_of_the_script():
    assert is_installed("/opt/conda/lib/python3.12/site-packages/torch/autograd/graph.py")
    assert is_installed("/usr/lib/python3/dist-packages/yaml/loader.py")
    assert not is_installed("/home/me/my-site-packages/train.py")


def test_a_frame_without_a_line_number_gets_the_line_before():
    def where():
        caller = sys._getframe(1)
        return caller.f_lineno, line_of(caller)

    code = compile("first = 1\nfound = where()", "script.py", "exec")
    # Two instructions on line 1, and then entries that say "no location" for all the rest.
    table = bytes([0x80 | 13 << 3 | 1, 0]) + bytes([0x80 | 15 << 3]) * (len(code.co_code) // 2 - 2)
    names = {"where": where}
    exec(code.replace(co_linetable=table), names)
    assert names["found"] == (None, 1)
