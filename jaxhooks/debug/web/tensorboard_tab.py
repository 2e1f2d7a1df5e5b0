"""The debugger's page as a tab of TensorBoard. It takes no port until the user asks it to."""

import functools
import os
from typing import TYPE_CHECKING, Any

from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Response

from jaxhooks.debug.web.guard import guarded, new_token

if TYPE_CHECKING:  # they import JAX, for which TensorBoard should not wait
    from jaxhooks.debug.web.app import DebuggerApp
    from jaxhooks.debug.web.workbench import Workbench

# TensorBoard runs this in the tab's frame. Its own URL has the token.
_ENTRY = """export function render() {
  const token = new URLSearchParams(parent.location.search).get("token") ?? "";
  location.replace(new URL(`page/index.html?${new URLSearchParams({ token })}`, import.meta.url));
}
"""


class DebuggerTab(base_plugin.TBLoader):  # type: ignore[misc]
    def __init__(self) -> None:
        self.token = new_token()

    def load(self, context: Any) -> "_Plugin":
        return _Plugin(self.token)


class _Plugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "jaxhooks_debugger"

    def __init__(self, token: str) -> None:
        self._token = token

    def is_active(self) -> bool:
        return True

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(
            es_module_path="/entry.js", tab_name="Debugger", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Any]:
        return {
            "/entry.js": guarded(Response(_ENTRY, mimetype="text/javascript")),
            "/page/*": lambda environ, start_response: self._app(environ, start_response),
        }

    @functools.cached_property
    def _app(self) -> "DebuggerApp":
        from jaxhooks.debug.web.app import DebuggerApp

        return DebuggerApp(self._token, listen=_listen)


def _listen(port: int) -> "Workbench":
    from jaxhooks.debug.web.workbench import Workbench

    workbench = Workbench(port=port, token=os.environ.get("JAXHOOKS_DEBUG_TOKEN") or None)
    workbench.server.start()
    return workbench
