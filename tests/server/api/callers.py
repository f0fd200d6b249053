"""The API, called in this process."""

import json

from django.test import Client

from reservations.models import User
from reservations.services.accounts import api_tokens
from reservations.services.core.actors import CONSOLE
from tests.server.world import NOW, host_token, make_user


class Caller:
    def __init__(self, token=None, **headers):
        self.headers = {"Authorization": f"Bearer {token}", **headers} if token else headers
        self.client = Client(enforce_csrf_checks=True)

    def send(self, method, path, body=None, headers=None):
        text = body if isinstance(body, str | bytes) else "" if body is None else json.dumps(body)
        url = path if "://" in path else f"/api/v1/{path}"
        return self.client.generic(
            method, url, text, "application/json", headers=self.headers | (headers or {})
        )

    def expect(self, status, method, path, body=None, headers=None):
        response = self.send(method, path, body, headers)
        assert response.status_code == status, f"{method} {path}: {response.content.decode()}"
        return response.json()

    def get(self, path, status=200):
        return self.expect(status, "GET", path)

    def post(self, path, body=None, status=200):
        return self.expect(status, "POST", path, body)

    def patch(self, path, body, status=200):
        return self.expect(status, "PATCH", path, body)

    def book(self, request="gpu:1", status=201, **fields):
        return self.post("reservations/", {"request": request, **fields}, status)


def with_token(name, admin=False, **headers):
    user = User.objects.filter(username=name).first() or make_user(name, admin)
    return Caller(api_tokens.issue(user, "test", actor=CONSOLE, now=NOW)[1], **headers)


def vouched(name, host="atlas", **headers):
    return Caller(host_token(host), **{"Labctl-Unix-User": name}, **headers)
