from typing import Any

import psycopg
from django.db.backends.postgresql import base
from psycopg_pool import PoolTimeout

USUAL_WAIT_SECONDS = 0.5


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """The pool waits as long for a database that is down as for a busy one, so tell the two apart."""
        pool = self.pool  # type: ignore[attr-defined]
        if pool is None or "isolation_level" in self.settings_dict["OPTIONS"]:
            return super().get_new_connection(conn_params)
        self.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        pool.open()
        try:
            return pool.getconn(timeout=USUAL_WAIT_SECONDS)
        except PoolTimeout:
            # Left alone, the pool finds a restart's dead connections one by one, with growing pauses.
            pool.check()
        if psycopg.pq.PGconn.ping(_conninfo(conn_params)) != psycopg.pq.Ping.OK:
            raise psycopg.OperationalError("PostgreSQL is not taking connections.")
        return pool.getconn()


def _conninfo(conn_params: dict[str, Any]) -> bytes:
    """Django's parameters, less those that are psycopg's and not libpq's."""
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    return psycopg.conninfo.make_conninfo(
        **{key: conn_params[key] for key in known & set(conn_params)}
    ).encode()
