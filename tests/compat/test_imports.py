import subprocess
import sys


def test_httpx_is_whole_before_any_call_can_look_for_it():
    # The SDK uses httpx if it is in `sys.modules`, even while another thread is importing it.
    program = """
import sys, spectre.compat, spectre.sync
with spectre.sync.open_runtime() as runtime:
    spectre.compat.openai_client(runtime.instance())
    print(hasattr(sys.modules.get("httpx"), "Client"))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"
