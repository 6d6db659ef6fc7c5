"""What an `allow` list comes to, under a node's settings. Pure."""

import enum
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

import msgspec

from dsec.allow import NODE, NODE_PORT, Rule, parse_rule
from dsec.errors import NotAllowed
from dsec_vmm.network.addresses import EVERYWHERE, NEVER, PRIVATE
from dsec_vmm.network.settings import NetworkSettings, proxy_url


class Depth(enum.IntEnum):
    """How far in an address lies. A way that is open to one depth is open to those before it."""

    PUBLIC = 0
    PRIVATE = 1
    NODE = 2
    """The host itself, or another of its cluster."""
    NEVER = 3


@dataclass(frozen=True)
class Way:
    name: str | None
    """If set, only to the addresses that DNS has given for this name or wildcard."""
    within: IPv4Network
    ports: range
    depth: Depth = Depth.PUBLIC


class Policy(msgspec.Struct, frozen=True):
    """Sandboxes with equal policies share rules and a DNS server. Projects share nothing."""

    project: str
    allow: tuple[str, ...]
    private: tuple[str, ...] = ()
    blocked: tuple[str, ...] = ()
    proxy: bool = False

    @classmethod
    def of(cls, project: str, allow: Sequence[str], settings: NetworkSettings) -> "Policy":
        proxy = proxy_url(settings) is not None
        return cls(project, tuple(sorted(allow)), tuple(settings.private), tuple(settings.blocked), proxy)

    def _rules(self) -> list[Rule]:
        return [rule for rule in map(parse_rule, self.allow) if rule.target != NODE]

    @property
    def reaches_node(self) -> bool:
        return any(rule.target == NODE and NODE_PORT in rule.ports for rule in map(parse_rule, self.allow))

    def resolvable(self) -> list[str]:
        """The names and wildcards for which DNS answers."""
        return list(dict.fromkeys(rule.target for rule in self._rules() if isinstance(rule.target, str)))

    def ways(self) -> list[Way]:
        grants = [parse_rule(entry) for entry in self.private]
        ways = [way for rule in self._rules() for way in (_public(rule), *self._granted(rule, grants))]
        return list(dict.fromkeys(ways))

    def _granted(self, rule: Rule, grants: Sequence[Rule]) -> Iterator[Way]:
        """The private hosts that both the sandbox and the administrator have named."""
        asked = rule.target
        for grant in grants if asked != "*" else ():
            given = grant.target
            ports = range(max(rule.ports.start, grant.ports.start), min(rule.ports.stop, grant.ports.stop))
            if not ports:
                continue
            depth = Depth.NODE if _is_one_host(given) else Depth.PRIVATE
            if grant.covers(asked):
                yield _way(asked, ports, depth)
            elif rule.covers(given) and (isinstance(asked, str) or self._depth_of(asked)):
                yield _way(given, ports, depth)
            # Not for a wildcard: anyone can make a name that resolves to the administrator's address.
            elif isinstance(asked, str) and _is_one_host(asked) and isinstance(given, IPv4Network):
                yield Way(asked, given, ports, depth)

    def _depth_of(self, addresses: IPv4Network) -> Depth:
        if any(map(addresses.subnet_of, NEVER)):
            return Depth.NEVER
        return Depth.PRIVATE if any(map(addresses.subnet_of, private_ranges(self.blocked))) else Depth.PUBLIC

    def check(self) -> None:
        """Refuses an address that the sandbox could never reach, rather than let its connections fail."""
        grants = [parse_rule(entry) for entry in self.private]
        for rule in self._rules():
            depth = self._depth_of(rule.target) if isinstance(rule.target, IPv4Network) else Depth.PUBLIC
            if depth == Depth.NEVER:
                raise NotAllowed(f"allow: {rule} is loopback, link-local or reserved, and cannot be reached")
            if depth and not any(self._granted(rule, grants)):
                raise NotAllowed(
                    f"allow: {rule} is private; an administrator can open it with the setting network.private"
                )

    def permits(
        self, host: str | None, address: IPv4Address | None, port: int, nodes: Collection[str]
    ) -> bool:
        """What the rules would say of a connection to `address`, found under the name `host`.

        For the proxy, which is asked by name. An address that is not known counts as public.
        """
        depth = self._depth_of(IPv4Network(address)) if address is not None else Depth.PUBLIC
        depth = max(depth, Depth.NODE if str(address) in nodes else Depth.PUBLIC)
        return any(
            port in way.ports
            and depth <= way.depth
            and (way.within == EVERYWHERE if address is None else address in way.within)
            and (way.name is None or (host is not None and Rule(way.name).covers(host)))
            for way in self.ways()
        )


def private_ranges(blocked: Sequence[str]) -> list[IPv4Network]:
    targets = (parse_rule(entry).target for entry in blocked)
    return [*PRIVATE, *(target for target in targets if isinstance(target, IPv4Network))]


def learned_names(ways: Sequence[Way]) -> list[str]:
    """Those whose addresses must be noted as DNS gives them."""
    return list(dict.fromkeys(way.name for way in ways if way.name))


def _public(rule: Rule) -> Way:
    return _way(EVERYWHERE if rule.target == "*" else rule.target, rule.ports, Depth.PUBLIC)


def _way(target: str | IPv4Network, ports: range, depth: Depth) -> Way:
    return (
        Way(target, EVERYWHERE, ports, depth) if isinstance(target, str) else Way(None, target, ports, depth)
    )


def _is_one_host(target: str | IPv4Network) -> bool:
    return "*" not in target if isinstance(target, str) else target.num_addresses == 1
