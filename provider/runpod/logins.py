"""Logins to private registries."""

from ...infras.runpod.account import LOGINS
from ...infras.runpod.client import Json, client
from ..base import Difference, Existing, Properties, Resource
from . import finding
from .requests import name_of


class RegistryLogin(Resource):
    def diff(self, existing: Existing, old: Properties, new: Properties) -> Difference:
        # A pod's own login: the image has been pulled, so a rotated password is no reason to give up the pod.
        ignored = {"username", "password"} if new.get("lasting") else set[str]()
        return Difference(replace=super().diff(existing, old, new).replace - ignored)

    def create(self, inputs: Properties) -> Existing:
        name = str(name_of(inputs))

        def matches(login: Json) -> bool:
            return login["name"] == name

        # Not adopted: its password cannot be read, and may be the wrong one that the user has since corrected.
        for login in finding.left_behind(LOGINS, name, matches):
            LOGINS.delete(login["id"])
        body = {"name": name, "username": inputs["username"], "password": inputs["password"]}
        return Existing(
            finding.create_once(LOGINS, name, matches, lambda: client().create(LOGINS.path, body)["id"]), {}
        )

    def read(self, existing: Existing, inputs: Properties) -> Existing | None:
        return existing if finding.refreshed(LOGINS, existing.id) else None

    def delete(self, existing: Existing, inputs: Properties) -> None:
        LOGINS.delete(existing.id)
