"""The public model of an agent card."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from ..wire.models import (
    LenientBool,
    LenientOptional,
    LenientTuple,
    WireModel,
    use_default_on_error,
)


class AgentSkill(WireModel):
    id: LenientOptional[str] = None
    name: LenientOptional[str] = None
    description: LenientOptional[str] = None
    tags: LenientTuple[str] = ()
    examples: LenientTuple[str] = ()
    input_modes: LenientTuple[str] = ()
    output_modes: LenientTuple[str] = ()


class AgentCapabilities(WireModel):
    streaming: LenientBool = False
    push_notifications: LenientBool = False
    extensions: LenientTuple[dict[str, Any]] = ()


class AgentCard(WireModel):
    """An agent's description of itself. Invalid fields are omitted, and other fields are kept."""

    model_config = ConfigDict(extra="allow")

    name: LenientOptional[str] = None
    description: LenientOptional[str] = None
    version: LenientOptional[str] = None
    skills: LenientTuple[AgentSkill] = ()
    default_input_modes: LenientTuple[str] = ()
    default_output_modes: LenientTuple[str] = ()
    capabilities: Annotated[AgentCapabilities, use_default_on_error(AgentCapabilities())] = (
        AgentCapabilities()
    )
    security_schemes: Annotated[dict[str, Any], use_default_on_error({})] = Field(
        default_factory=dict
    )
