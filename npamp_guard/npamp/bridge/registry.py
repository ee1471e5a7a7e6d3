"""The `protocol_id` values that are carried here (NPAMP-REG §6, §7)."""

from enum import IntEnum


class ProtocolId(IntEnum):
    MCP = 0x01
    A2A = 0x02
    HTTP = 0x03
    WEBSOCKET = 0x04
    AGUI = 0x35  # experimental, as NPAMP-MAP-AGUI §2 suggests
    OPAQUE = 0x3F  # experimental, as NPAMP-MAP-MSAGENTFW §2 suggests
    GUARD_LINK = 0xA7  # private use


NULL_ID = 0x00
JSON_RPC = frozenset({ProtocolId.MCP, ProtocolId.A2A})
ASSIGNED = JSON_RPC | {ProtocolId.HTTP, ProtocolId.WEBSOCKET}
