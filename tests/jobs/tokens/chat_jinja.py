"""Chat templates that render in the style of well-known model families."""

QWEN_SYSTEM = "You are helpful."

# Some families refuse any other order of roles. Tool traffic is left out of the count.
_ALTERNATE = r"""
{%- set spoken = namespace(count=0) -%}
{%- for m in messages -%}
  {%- if not (loop.first and m.role == 'system') and not (has_tools and (m.role == 'tool' or m.tool_calls)) -%}
    {%- if m.role != ['user', 'assistant'][spoken.count % 2] -%}
      {{- raise_exception('Roles must alternate between user and assistant') -}}
    {%- endif -%}
    {%- set spoken.count = spoken.count + 1 -%}
  {%- endif -%}
{%- endfor -%}
"""

_CALLS = r"""
{%- macro calls(m, between) -%}
  {{- m.tool_calls | map(attribute='function') | map('tojson') | join(between) -}}
{%- endmacro -%}
"""

_CHATML = r"""
{%- for m in messages -%}
  {{- '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
"""

# Like the real one, this drops turns whose role it does not know, and all reasoning but the last reply's.
_QWEN = r"""
{%- if messages[0].role != 'system' -%}{{- '<|im_start|>system\nDEFAULT<|im_end|>\n' -}}{%- endif -%}
{%- for m in messages -%}
  {%- if m.role == 'tool' -%}
    {%- if loop.first or loop.previtem.role != 'tool' -%}{{- '<|im_start|>user' -}}{%- endif -%}
    {{- '\n<tool_response>\n' + m.content + '\n</tool_response>' -}}
    {%- if loop.last or loop.nextitem.role != 'tool' -%}{{- '<|im_end|>\n' -}}{%- endif -%}
  {%- elif m.role in ['system', 'user', 'assistant'] -%}
    {{- '<|im_start|>' + m.role + '\n' -}}
    {%- if m.role == 'assistant' and loop.last -%}
      {{- '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' -}}
    {%- endif -%}
    {{- m.content -}}
    {%- for call in m.tool_calls | default([]) -%}
      {%- if m.content or not loop.first -%}{{- '\n' -}}{%- endif -%}
      {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
""".replace("DEFAULT", QWEN_SYSTEM)

_LLAMA3 = r"""
{{- bos_token -}}
{%- for m in messages -%}
  {{- '<|start_header_id|>' + ('ipython' if m.role == 'tool' else m.role) + '<|end_header_id|>\n\n' -}}
  {{- (calls(m, '\n') if m.tool_calls else m.content | trim) + '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' -}}{%- endif -%}
"""

_LLAMA2 = r"""
{%- for m in messages -%}
  {%- if m.role == 'system' -%}
    {{- bos_token + '[INST] <<SYS>>\n' + m.content | trim -}}
  {%- elif m.role == 'user' -%}
    {{- '\n<</SYS>>\n\n' if not loop.first and loop.previtem.role == 'system' else bos_token + '[INST] ' -}}
    {{- m.content | trim + ' [/INST]' -}}
  {%- else -%}
    {{- ' ' + m.content | trim + ' ' + eos_token -}}
  {%- endif -%}
{%- endfor -%}
"""

_MISTRAL = r"""
{{- bos_token -}}
{%- for m in messages -%}
  {%- if m.role == 'system' -%}{{- '[SYSTEM_PROMPT] ' + m.content + '[/SYSTEM_PROMPT]' -}}
  {%- elif m.role == 'user' -%}{{- '[INST] ' + m.content + '[/INST]' -}}
  {%- elif m.role == 'tool' -%}{{- '[TOOL_RESULTS] ' + m.content + '[/TOOL_RESULTS]' -}}
  {%- elif m.tool_calls -%}{{- '[TOOL_CALLS] [' + calls(m, ', ') + ']' + eos_token -}}
  {%- else -%}{{- ' ' + m.content + eos_token -}}
  {%- endif -%}
{%- endfor -%}
"""

_GEMMA = r"""
{{- bos_token -}}
{%- set preamble = messages[0].content | trim + '\n\n' if messages[0].role == 'system' else '' -%}
{%- for m in messages if m.role != 'system' -%}
  {{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' -}}
  {{- (preamble if loop.first else '') + m.content | trim + '<end_of_turn>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<start_of_turn>model\n' -}}{%- endif -%}
"""

_PHI = r"""
{%- for m in messages -%}
  {{- '<|' + m.role + '|>\n' + m.content + '<|end|>\n' -}}
{%- endfor -%}
{{- '<|assistant|>\n' if add_generation_prompt else eos_token -}}
"""

_GLM = r"""
{{- '[gMASK]<sop>' -}}
{%- for m in messages -%}
  {{- '<|' + ('observation' if m.role == 'tool' else m.role) + '|>\n' -}}
  {{- calls(m, '\n') if m.tool_calls else m.content -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|assistant|>' -}}{%- endif -%}
"""

# No model has this style: headers start with plain text, no role goes by its name, and replies close differently.
_INVENTED = r"""
{%- set names = {'system': 'Charter', 'user': 'Visitor', 'assistant': 'Oracle', 'tool': 'Instrument'} -%}
{{- bos_token -}}
{%- for m in messages -%}
  {%- if m.role not in names -%}{{- raise_exception('Unknown role: ' + m.role) -}}{%- endif -%}
  {{- '~~ ' + names[m.role] + ' speaks<|quill|>' + (calls(m, '\n') if m.tool_calls else m.content) -}}
  {{- ('<|spoken|>' if m.role == 'assistant' else '<|heard|>') + ' ***\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '~~ Oracle speaks<|quill|>' -}}{%- endif -%}
"""

JINJA = {
    "chatml": _CHATML,
    "qwen": _QWEN,
    "llama3": _CALLS + _LLAMA3,
    "llama2": _ALTERNATE + _LLAMA2,
    "mistral": "{%- set has_tools = true -%}" + _ALTERNATE + _CALLS + _MISTRAL,
    "gemma": _ALTERNATE + _GEMMA,
    "phi": _PHI,
    "glm": _CALLS + _GLM,
    "invented": _CALLS + _INVENTED,
}
