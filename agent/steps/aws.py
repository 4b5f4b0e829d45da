"""The `aws` step, which makes one AWS call and can capture its reply."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jmespath
import jmespath.functions

from agent.aws import imds, operations
from agent.aws.any_call import Caller
from agent.errors import AgentError
from agent.redaction import SECRETS
from agent.steps.action import Action, Context, failure
from agent.steps.options import BOOLEAN, DATA, IDENTIFIER, LINE, Expression, list_of, mapping_of, option
from agent.steps.run import LARGEST_CAPTURE


@dataclass(frozen=True)
class CallAws(Action):
    """Makes any AWS call, with the agent's credentials and backoff. See [AWS calls](aws-steps.md)."""

    aws: str = option(LINE, "`ec2.DescribeTags`; or as the CLI or boto3 spell it.", literal=True)
    with_: Mapping[str, Any] | None = option(mapping_of(DATA), "The parameters, as in the API.", None)
    query: str = option(LINE, "JMESPath, as the CLI's `--query`. It picks what is captured.", "")
    capture: str | None = option(IDENTIFIER, "Put the reply in `vars.NAME`, with its types.", None, literal=True)
    waiter: str = option(LINE, "Repeat the call until this waiter of its own is satisfied.", "", literal=True)
    allow: tuple[str, ...] = option(list_of(LINE), "Error codes that count as success.", ())
    capture_error: str | None = option(
        IDENTIFIER, "Put the allowed code that came in `vars.NAME`; empty if none did.", None, literal=True
    )
    idempotent: bool = option(BOOLEAN, "It is safe to make again when its reply is lost.", False, literal=True)
    region: str = option(LINE, "By default, the instance's.", "")

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        yield from _model_problems(given)
        if "capture_error" in given and not given.get("allow"):
            yield "capture_error", "goes with allow, which names the codes"

    @classmethod
    def is_repeatable(cls, given: Mapping[str, Any]) -> bool:
        operation = operations.find(given["aws"])
        if BOOLEAN.convert(given.get("idempotent", False)):
            return True

        parameters = given.get("with", {})
        if isinstance(parameters, Expression):
            # The expression may yield any parameter that the operation takes.
            input_shape = operation.model.input_shape
            parameters = input_shape.members if input_shape else ()
        return operation.is_safe_to_repeat(parameters)

    def apply(self, context: Context) -> bool:
        operation = operations.find(self.aws)
        may_repeat = self.idempotent or operation.is_safe_to_repeat(self.with_ or ())
        region = self.region or _default_region(context)
        caller = Caller(context.aws, operation, context.deadline, region, may_repeat=may_repeat, expected=self.allow)
        request = self._request(operation, context)

        try:
            if self.waiter:
                reply = caller.wait_until(self.waiter, request, context.show_progress)
            else:
                reply = caller.all_pages(request)
        except AgentError as error:
            return self.take_error(error, context)
        return self.take_reply(reply, context)

    def take_reply(self, reply: Any, context: Context) -> bool:
        """Judge and capture a reply, and tell whether the call changed anything. A rehearsal calls this too."""
        operation = operations.find(self.aws)
        failures = operation.failures_in(reply)
        # A reply may report one failure twice, as a count and as a list, so allowing either is enough.
        allowed = [field for field in failures if field in self.allow]
        if failures and not allowed:
            hint = f"to go on, and read the reply in a capture, add allow: {failures[0]}"
            raise failure(f"{operation} was accepted, but its reply has {failures[0]}", hint)

        if self.capture:
            SECRETS.add_documents(list(operation.secrets_in(reply)))
            context.captured[self.capture] = self._pick(reply)
        if self.capture_error:
            context.captured[self.capture_error] = allowed[0] if allowed else ""
        return not operation.only_reads

    def take_error(self, error: AgentError, context: Context) -> bool:
        """Capture an error that is allowed, and raise any other. A rehearsal calls this too."""
        if error.answer not in self.allow:
            raise error

        context.output(f"{error.message}\n".encode())
        if self.capture:
            context.captured[self.capture] = None
        if self.capture_error:
            context.captured[self.capture_error] = error.answer
        return False

    def _pick(self, reply: Any) -> Any:
        """Return the part of the reply that is to be captured."""
        picked = reply
        if self.query:
            try:
                picked = jmespath.search(self.query, reply)
            except ValueError as error:
                # JMESPath's own message is left out, as it may quote a secret from the reply.
                raise failure(f"query: it does not fit the reply ({type(error).__name__})") from None

        if _size_of(picked) > LARGEST_CAPTURE:
            raise failure("its reply is more than the 1 MiB that capture takes", "pick less of it with query")
        return picked

    def _request(self, operation: operations.Operation, context: Context) -> dict[str, Any]:
        """Build the request. Its idempotency tokens are the same for each attempt of this step, even after a reboot."""
        assert context.launch
        request = operation.request(self.with_ or {})
        seed = json.dumps([context.launch.record.started_at, context.name, context.item_key, request], sort_keys=True)
        for name in operation.tokens:
            if name not in request:
                instance_id = context.aws.instance.identity(context.deadline).id
                request[name] = str(uuid.uuid5(uuid.NAMESPACE_OID, instance_id + seed))
        return request


def _model_problems(given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Check the options against the operation's model. Yield a key and a message for each that is wrong."""
    try:
        operation = operations.find(given["aws"])
    except (AgentError, ValueError) as error:
        yield "aws", _on_one_line(error)
        return

    waiter = given.get("waiter")
    if waiter:
        try:
            operation.waiter(waiter)
        except (AgentError, ValueError) as error:
            yield "waiter", _on_one_line(error)

    parameters = given.get("with", {})
    if not isinstance(parameters, Expression):
        try:
            operation.request(parameters, lambda value: isinstance(value, Expression))
        except (AgentError, ValueError) as error:
            key = "with" if "with" in given else "aws"
            yield key, _on_one_line(error)

    query = given.get("query")
    if query and not isinstance(query, Expression):
        try:
            _check_functions(jmespath.compile(query).parsed)
        except ValueError as error:
            yield "query", _on_one_line(error)


def _on_one_line(error: Exception) -> str:
    """JMESPath's message has several lines, and the last is a caret that points at the fault."""
    words = str(error).rstrip("^ ").split()
    return " ".join(words)


def _check_functions(node: Any) -> None:
    """Refuse an unknown function now. JMESPath itself looks a function up only when it comes to it."""
    if not isinstance(node, dict):
        return
    if node["type"] == "function_expression" and node["value"] not in jmespath.functions.Functions.FUNCTION_TABLE:
        raise ValueError(f"there is no function {node['value']}()")
    for child in node["children"]:
        _check_functions(child)


def _size_of(value: Any) -> int:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode("utf-8", "replace"))


def _default_region(context: Context) -> str:
    """Return the instance's region, whatever `env` sets for the sake of other steps."""
    if imds.is_disabled():
        return context.aws.region(context.deadline)
    return context.aws.own_region(context.deadline)
