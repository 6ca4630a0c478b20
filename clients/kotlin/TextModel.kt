// Runs a .tflite file that keras_bert_blocks exported with inputs="text". Copy it into an app that
// depends on com.google.ai.edge.litert:litert 1.4 or 2.2. Version 2.0.3 has no Interpreter.
// The results are those of Python's load_tflite. Offsets count UTF-16 units, as substring does.
package bertblocks

import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.util.TreeSet
import java.util.zip.CRC32
import java.util.zip.ZipEntry
import java.util.zip.ZipInputStream
import kotlin.math.exp
import kotlin.math.ln
import org.json.JSONArray
import org.json.JSONObject
import org.tensorflow.lite.DataType
import org.tensorflow.lite.Interpreter

/** Act on [label] only if it is [accepted]. Only [TextModel.parse] fills in [entities]. */
data class Classification(
    val label: String,
    val score: Double,
    val scores: Map<String, Double>,
    val familiarity: Double?,
    val accepted: Boolean,
    val entities: List<Entity> = emptyList(),
)

/** The labels that apply, likeliest first, and the probability of every label. */
data class MultiLabelClassification(val labels: List<String>, val scores: Map<String, Double>)

/** [value] is the canonical value if [text] is a known synonym, and otherwise [text]. */
data class Entity(
    val text: String, val label: String, val start: Int, val end: Int, val score: Double, val value: String,
)

/** [text] is empty if the context holds no answer. */
data class Answer(val text: String, val start: Int, val end: Int, val score: Double)

/** A call's outputs, flat and by name. */
typealias Outputs = Map<String, DoubleArray>

/** All that a [TextModel] needs of a runtime. */
interface Graph : AutoCloseable {
    val inputCount: Int

    fun run(inputs: Map<String, ByteArray>): Outputs
}

/** The only code that calls LiteRT. */
class LiteRtGraph(file: ByteArray) : Graph {
    private val signature = "serving_default"
    private val interpreter =
        Interpreter(ByteBuffer.allocateDirect(file.size).order(ByteOrder.nativeOrder()).put(file))
    override val inputCount = interpreter.getSignatureInputs(signature).size

    init {
        val further = interpreter.getSignatureInputs(signature).toList() - setOf("text", "text_pair")
        if (further.isNotEmpty()) interpreter.close()
        require(further.isEmpty()) { "The file also takes $further, and TextModel gives it only text." }
    }

    override fun run(inputs: Map<String, ByteArray>): Outputs {
        interpreter.runSignature(inputs, emptyMap(), signature)
        return interpreter.getSignatureOutputs(signature).associateWith { name ->
            val tensor = interpreter.getOutputTensorFromSignature(name, signature)
            val data = tensor.asReadOnlyBuffer().order(ByteOrder.nativeOrder())
            when (val type = tensor.dataType()) {
                DataType.FLOAT32 -> DoubleArray(data.capacity() / 4) { data.getFloat(4 * it).toDouble() }
                DataType.INT32 -> DoubleArray(data.capacity() / 4) { data.getInt(4 * it).toDouble() }
                else -> error("The output $name is $type. Only float32 and int32 can be read.")
            }
        }
    }

    override fun close() = interpreter.close()
}

/**
 * A loaded file. Calls block, so make them off the main thread. Threads may share it, and take turns.
 *
 * @throws IllegalArgumentException if the file is damaged, takes token ids, or has a newer format.
 */
class TextModel(file: ByteArray, openGraph: (ByteArray) -> Graph = ::LiteRtGraph) : AutoCloseable {
    private val settings = readSettings(file)
    private val graph = openGraph(file)
    private val reader = Reader(graph, settings)
    private var isClosed = false

    val task: String = settings.task
    val labels: List<String> = settings.labels
    val entityTypes: List<String> = settings.entityTypes

    fun classify(text: String, pair: String? = null): Classification =
        best(read("classify", text, pair).values)

    fun classifyMultiLabel(text: String, pair: String? = null, threshold: Double = 0.5): MultiLabelClassification {
        require(threshold in 0.0..1.0) { "threshold must be from 0 to 1. Received: $threshold" }
        val scores = named(read("classifyMultiLabel", text, pair).values)
        val applying = labels.filter { scores.getValue(it) > threshold }
        return MultiLabelClassification(applying.sortedByDescending(scores::getValue), scores)
    }

    fun parse(text: String): Classification {
        val (values, spans) = read("parse", text)
        return best(values).copy(entities = entities(text, spans))
    }

    fun tag(text: String): List<Entity> = entities(text, read("tag", text).spans)

    fun answer(question: String, context: String): Answer {
        val (start, end, _, score) = read("answer", question, context).spans.single()
        return Answer(context.substring(start, end), start, end, score)
    }

    /** [promptName] picks one of the model's prompts to put before the text. */
    fun embed(text: String, promptName: String? = null): FloatArray {
        val prompt = if (promptName == null) "" else settings.prompts[promptName]
        require(prompt != null) { "promptName must be one of ${settings.prompts.keys}. Received: $promptName" }
        return read("embed", prompt + text).values.getValue("embedding").map(Double::toFloat).toFloatArray()
    }

    /** The outputs of a regressor (`values`) or of a model of your own. */
    fun predict(text: String, pair: String? = null): Outputs = read("predict", text, pair).values

    @Synchronized
    override fun close() {
        if (!isClosed) graph.close()
        isClosed = true
    }

    @Synchronized
    private fun read(method: String, text: String, pair: String? = null): Reading {
        check(!isClosed) { "The model has been closed. Load it again." }
        val methods = METHODS.getValue(task)
        require(method in methods) { "This file's task is $task. Call ${methods[0]}, not $method." }
        val texts = listOfNotNull(text, pair)
        require(texts.size == graph.inputCount) {
            "This file takes ${if (pair == null) "two texts" else "single texts"}."
        }
        val length = texts.maxOf(String::length)
        require(length <= LONGEST_TEXT) { "The text's length is $length, and the limit is $LONGEST_TEXT." }
        return reader.read(texts.map(::wellFormed))
    }

    private fun named(values: Outputs) = labels.zip(values.getValue("scores").asList()).toMap()

    private fun best(values: Outputs): Classification {
        val scores = named(values)
        val (label, score) = scores.maxBy { it.value }
        val familiarity = values["familiarity"]?.single()
        val accepted = familiarity == null || familiarity.toFloat() >= settings.threshold
        return Classification(label, score, scores, if (settings.rejectsByClass) null else familiarity, accepted)
    }

    private fun entities(whole: String, spans: List<Span>) = spans.map { (start, end, type, score) ->
        val text = whole.substring(start, end)
        val key = text.lowercase().split(SPACES).filter(String::isNotEmpty).joinToString(" ")
        Entity(text, entityTypes[type], start, end, score, settings.synonyms[key] ?: text)
    }
}

private const val FORMAT_VERSION = 4
private const val LONGEST_TEXT = 2_000_000
private val METHODS = mapOf(
    "classification" to listOf("classify"),
    "multi_label" to listOf("classifyMultiLabel"),
    "intent_slots" to listOf("parse", "classify", "tag"),
    "token_classification" to listOf("tag"),
    "question_answering" to listOf("answer"),
    "embedding" to listOf("embed"),
    "regression" to listOf("predict"),
    "custom" to listOf("predict"),
)

/** Java would encode a lone surrogate as "?". Python reads it as U+FFFD, which is as long. */
private fun wellFormed(text: String) = buildString {
    text.codePoints().forEach { appendCodePoint(if (it in 0xD800..0xDFFF) 0xFFFD else it) }
}

// The settings, which are in a zip archive at the file's end.

/** A column of a tagger's logits. Its role is B(egins), I(nside), E(nds), S(ingle) or O(utside). */
private class Tag(json: JSONObject) {
    val role: String = json.getString("role")
    val type = json.getInt("type")
    val needsOpen = json.getBoolean("needs_open")
    val staysOpen = json.getBoolean("stays_open")

    fun mayFollow(previous: Tag) =
        if (needsOpen) previous.role in "BI" && previous.type == type else !previous.staysOpen
}

private class Settings(json: JSONObject, files: Map<String, String>) {
    val task: String = json.getString("task")
    val options: JSONObject = json.getJSONObject("options")
    val longText: String = options.getString("long_text")
    val maxLength = json.getInt("max_length")
    val maxBytes = json.getInt("max_bytes")

    /** The special tokens. Format 2 has none, and cannot read a text in parts. */
    val template: JSONObject? = json.optJSONObject("template")
    val labels = (json.optJSONObject("labels")?.optJSONArray("intents") ?: json.optJSONArray("labels"))
        .takeIf { "labels.txt" in files }.items<String>().filter { it != options.opt("none_label") }
    val entityTypes = json.optJSONArray("entity_types")?.items<String>()
        ?: files["entity_types.txt"].orEmpty().lines().dropLast(1)
    val tags = json.optJSONArray("tags")?.items<JSONObject>()?.map(::Tag)
    val threshold = json.optDouble("threshold", 0.05).toFloat()

    /** Whether the output `familiarity` is only a stand-in for it, which decides `accepted`. */
    val rejectsByClass = json.optBoolean("rejects_by_class")
    val synonyms = json.optJSONObject("synonyms").entries<String>()
    val prompts = options.optJSONObject("prompts").entries<String>()
    val slotsOfIntents = json.optJSONObject("intent_slots").entries<JSONArray>().mapValues { it.value.items<String>() }
}

private inline fun <reified T> JSONArray?.items() = if (this == null) emptyList() else List(length()) { get(it) as T }

private inline fun <reified T> JSONObject?.entries() =
    if (this == null) emptyMap() else names().items<String>().associateWith { get(it) as T }

private fun readSettings(file: ByteArray): Settings {
    require(file.size >= 8 && String(file, 4, 4) == "TFL3") { "The file is not a TFLite file." }
    val files = blamingTheFile { unzip(file) }
    val text = requireNotNull(files["bert_blocks.json"]) {
        "The file has been cut short, or was not written by keras_bert_blocks. Copy or export it again."
    }
    val json = blamingTheFile { JSONObject(text) }
    val version = json.optInt("format_version")
    require(version <= FORMAT_VERSION) {
        "The file has format version $version, and this client reads up to $FORMAT_VERSION. Upgrade TextModel.kt."
    }
    require(!json.isNull("max_bytes")) { "The file takes token ids. Export it again with inputs=\"text\"." }
    val settings = blamingTheFile {
        val checksum = CRC32().apply { update(file, 0, json.getInt("graph_size")) }.value
        // LiteRT would run altered weights without a word.
        check(checksum == json.getLong("graph_crc32")) { "the graph's checksum is wrong" }
        Settings(json, files)
    }
    require(settings.task in METHODS) { "The file has the task \"${settings.task}\". Upgrade TextModel.kt." }
    return settings
}

private fun <T> blamingTheFile(action: () -> T): T = try {
    action()
} catch (cause: Exception) {
    throw IllegalArgumentException("The file is damaged (${cause.message ?: cause}). Copy or export it again.", cause)
}

/** The text of each entry, or no entries if there is no archive. */
private fun unzip(file: ByteArray): Map<String, String> {
    val numbers = ByteBuffer.wrap(file).order(ByteOrder.LITTLE_ENDIAN)
    // The archive's last record points to its directory, and that to its first entry.
    val end = (file.size - 22 downTo 0).find { numbers.getInt(it) == 0x06054b50 } ?: return emptyMap()
    val start = numbers.getInt(numbers.getInt(end + 16) + 42)
    return ZipInputStream(file.inputStream(start, file.size - start)).use { zip ->
        generateSequence { zip.nextEntry }.associate { entry ->
            check(entry.method == ZipEntry.STORED) { "${entry.name} has been compressed" }
            entry.name to zip.readBytes().decodeToString()
        }
    }
}

// Reading a text: in one call if that is enough, and otherwise in parts.

private data class Span(val start: Int, val end: Int, val type: Int, val score: Double)

/** The network's outputs for the whole text, and the spans in the last text. */
private data class Reading(val values: Outputs, val spans: List<Span>)

private data class Token(val id: Int, val start: Int, val end: Int, val beginsWord: Boolean)

/** [shift] turns a token's index into its position. From [ownedFrom] on, this window gives most context. */
private class Window(val tokens: IntRange, val ownedFrom: Int, val shift: Int, val outputs: Outputs)

private const val LISTED_TOKENS = 256
private const val TOO_OLD = "The text is too long for one call, and this file is from an earlier " +
    "keras_bert_blocks, so it cannot be read in parts. Export the model again, or shorten the text."
private val ADDED_OUTPUTS = setOf("spans", "span_scores", "truncated", "text_tokens")

private class Reader(private val graph: Graph, private val settings: Settings) {
    private val answers = settings.task == "question_answering"
    private val hasSpans = answers || "tag" in METHODS.getValue(settings.task)

    fun read(texts: List<String>): Reading {
        val contents = texts.map(String::toByteArray)
        if (contents.all { it.size < settings.maxBytes }) {
            val outputs = run(contents)
            // Format 2 records "head" in place of "windows", which is the default for spans.
            val slides = settings.longText == if (settings.template == null && hasSpans) "head" else "windows"
            if (!slides || outputs.getValue("truncated")[0] == 0.0) {
                val spans = if (hasSpans) spansOfFile(contents.last(), outputs) else emptyList()
                return Reading(combine(listOf(outputs)), spans)
            }
        }
        val (tokens, windows) = readInWindows(texts)
        val values = combine(windows.map(Window::outputs))
        val spans = when {
            answers -> listOf(findAnswer(texts.last(), tokens, windows, settings))
            hasSpans -> findEntities(texts.last(), tokens, windows, settings, values["scores"]?.argmax())
            else -> emptyList()
        }
        return Reading(values, spans)
    }

    private fun run(contents: List<ByteArray>) =
        graph.run(listOf("text", "text_pair").zip(contents.map { it.copyOf(settings.maxBytes) }).toMap())

    /** An input that has the network read [tokens], and lists the tokens of [text]. */
    private fun request(tokens: List<Token>, text: String = ""): ByteArray {
        val head = ByteBuffer.allocate(8 + 4 * tokens.size).order(ByteOrder.LITTLE_ENDIAN)
        head.put(0xFF.toByte()).put("ids".toByteArray()).putInt(tokens.size) // UTF-8 never has the byte 255.
        tokens.forEach { head.putInt(it.id) }
        return head.array() + text.toByteArray()
    }

    private fun spansOfFile(text: ByteArray, outputs: Outputs): List<Span> {
        val scores = outputs.getValue("span_scores")
        val rows = outputs.getValue("spans").map(Double::toInt).chunked(3).takeWhile { it[0] >= 0 }
        if (answers && rows.isEmpty()) return listOf(Span(0, 0, 0, scores[0]))
        return rows.mapIndexed { row, (start, end, type) ->
            Span(String(text, 0, start).length, String(text, 0, end).length, type, scores[row])
        }
    }

    /** Averages the windows' outputs. Probabilities are averaged as the logits that they came from. */
    private fun combine(windows: List<Outputs>): Outputs {
        val names = windows[0].keys.filterNot { it in ADDED_OUTPUTS || (hasSpans && it.endsWith("logits")) }
        return names.associateWith { name ->
            fun means(transform: (Double) -> Double) = DoubleArray(windows[0].getValue(name).size) { column ->
                windows.map { transform(it.getValue(name)[column]) }.average()
            }
            when {
                name != "scores" || windows.size == 1 -> means { it }
                settings.task != "multi_label" -> means { ln(maxOf(it, 1.2e-38)) }.softmax()
                else -> means { it.coerceIn(1e-30, 1 - 6e-8).let { chance -> ln(chance / (1 - chance)) } }
                    .map { 1 / (1 + exp(-it)) }.toDoubleArray()
            }
        }
    }

    /** The tokens that are kept of the last text, and its windows. A pair's first text is in each. */
    private fun readInWindows(texts: List<String>): Pair<List<Token>, List<Window>> {
        val template = requireNotNull(settings.template) { TOO_OLD }
        val (start, middle, end) = listOf("start", "middle", "end").map { template.getJSONArray(it).length() }
        val specialsBefore = if (texts.size == 2) start + middle else start
        val budget = settings.maxLength - specialsBefore - end
        val enough = if (settings.longText == "head" && texts.size == 1) budget else Int.MAX_VALUE
        val kept = keep(texts.map { tokenize(it, enough) }, budget)
        val (lead, tokens) = kept.dropLast(1) to kept.last()
        val room = budget - lead.sumOf { it.size }
        val overlap = minOf(settings.options.optInt("window_overlap", minOf(128, settings.maxLength / 3)), room / 2)
        return tokens to (0 until maxOf(tokens.size - overlap, 1) step maxOf(room - overlap, 1)).map { first ->
            val inside = first until minOf(first + room, tokens.size)
            val outputs = run(lead.map { request(it) } + request(tokens.slice(inside)))
            Window(inside, if (first == 0) 0 else first + overlap / 2, specialsBefore + budget - room - first, outputs)
        }
    }

    /** Keeps what `long_text` names. The longer text of a pair is cut first, but with windows only the first is. */
    private fun keep(texts: List<List<Token>>, budget: Int): List<List<Token>> {
        val (first, second) = texts[0].size to (texts.getOrNull(1)?.size ?: 0)
        if (settings.longText == "windows") {
            return if (texts.size == 1) texts else listOf(texts[0].take(maxOf(budget / 2, budget - second)), texts[1])
        }
        val shorter = minOf(first, second, budget / 2)
        val lengths = if (first <= second) listOf(shorter, budget - shorter) else listOf(budget - shorter, shorter)
        return texts.zip(lengths) { tokens, length ->
            val head = mapOf("head" to length, "tail" to 0, "both" to length / 4).getValue(settings.longText)
            if (tokens.size <= length) tokens else tokens.take(head) + tokens.takeLast(length - head)
        }
    }

    /**
     * Has the file list the tokens of parts that overlap, since those next to a cut may be wrong.
     * Once there are [enough] tokens, the rest of the text may be left out.
     */
    private fun tokenize(text: String, enough: Int): List<Token> {
        val points = text.codePoints().toArray() // The file's offsets count these.
        val size = minOf(settings.maxBytes - request(emptyList()).size - 1, 2048)
        val settled = mutableListOf<Token>() // No later part can change these.
        var recent = emptyList<Token>()
        var begin = 0
        while (settled.size < enough) {
            var end = begin
            var bytes = 0
            while (end < points.size) {
                bytes += listOf(0, 0x80, 0x800, 0x10000).count { points[end] >= it }
                if (bytes > size) break
                end++
            }
            val found = listTokens(String(points, begin, end - begin), begin)
            recent = splice(recent, found, begin)
            if (found.size < LISTED_TOKENS && end == points.size) break
            begin = nextBegin(found, begin, if (found.size == LISTED_TOKENS) found.last().end else end)
            settled += recent.takeWhile { it.end < begin }
            recent = recent.dropWhile { it.end < begin }
        }
        val units = points.runningFold(0) { offset, point -> offset + Character.charCount(point) }
        return (settled + recent).map { it.copy(start = units[it.start], end = units[it.end]) }
    }

    private fun listTokens(part: String, begin: Int): List<Token> {
        val table = run(listOf(request(emptyList(), part), request(emptyList())).take(graph.inputCount))
        val (ids, starts, ends, words) = table.getValue("text_tokens").map(Double::toInt).chunked(LISTED_TOKENS)
        return ids.indices.filter { ids[it] >= 0 }
            .map { Token(ids[it], begin + starts[it], begin + ends[it], words[it] != words.getOrNull(it - 1)) }
    }

    /** Three quarters of the way to [reach], moved back to the start of its word, or else of its token. */
    private fun nextBegin(tokens: List<Token>, begin: Int, reach: Int): Int {
        val target = begin + maxOf((reach - begin) * 3 / 4, 1)
        val before = tokens.takeWhile { it.start <= target }
        val wordGoesOn = tokens.getOrNull(before.size)?.beginsWord == false
        if (before.isEmpty() || (before.last().end <= target && !wordGoesOn)) return target
        return listOf(before.last { it.beginsWord }.start, before.last().start, target).first { it > begin }
    }

    /** Joins the tokens of two parts at the shared token that is farthest from both cuts. */
    private fun splice(earlier: List<Token>, later: List<Token>, begin: Int): List<Token> {
        val (earlierRows, laterRows) = listOf(earlier, later).map { tokens ->
            tokens.withIndex().associate { (row, token) -> token.copy(beginsWord = false) to row }
        }
        val shared = laterRows.keys.filter { it in earlierRows }
        shared.getOrNull(shared.size / 2)?.let {
            return earlier.take(earlierRows.getValue(it) + 1) + later.drop(laterRows.getValue(it) + 1)
        }
        // One token may run through the overlap, such as a very long unknown word.
        val kept = earlier.filter { it.start < begin }
        val last = kept.lastOrNull() ?: return later
        val (inside, after) = later.partition { it.start < last.end }
        return kept.dropLast(1) + last.copy(end = (inside + last).maxOf { it.end }) + after
    }
}

// Spans from the logits of a long text's windows. For a shorter text, the file finds them itself.

private val SPACES = Regex("[\\t-\\r\\x1c-\\x1f\\x85\\p{Z}]+")
private val ATTACHED = Regex("(?!\\u20e3)[\\p{M}\\p{Cf}]")

/** Punctuation, symbols, and the letters of Thai, Japanese and Chinese, are words by themselves. */
private val STANDS_ALONE = Regex(
    "[\\x00-\\x20\\x7f\\p{P}\\p{S}\\p{Cn}\\p{Co}\\u20e3\\u2139\\u0e01-\\u0e59\\u3041-\\u3096\\u309d-\\u30ff" +
        "\\u31f0-\\u31ff\\u3400-\\u9fff\\uf900-\\ufad9\\x{1aff0}-\\x{1b167}\\x{20000}-\\x{323af}]",
)

/** Each character gets the first class that it matches, so that the rules of graphemes can be patterns. */
private val CLASSES = listOf(
    'R' to "\\r", 'N' to "\\n", 'z' to "\\u200d", 'j' to "\\u200c", // Line ends, the joiner and the non-joiner.
    'k' to "\\u094d\\u09cd\\u0acd\\u0b4d\\u0c4d\\u0d4d\\u1039\\u17d2\\u1a60\\u1b44\\u1bab\\u1cf5\\u1cf6\\ua9c0\\uaaf6" +
        "\\x{10a3f}\\x{11133}\\x{1193e}\\x{11a3a}\\x{11a47}\\x{11a99}", // Linkers, which make conjuncts.
    'p' to "\\u0600-\\u0605\\u06dd\\u070f\\u0890\\u0891\\u08e2\\u0d4e\\x{110bd}\\x{110cd}\\x{111c2}\\x{111c3}" +
        "\\x{1193f}\\x{11941}\\x{11a84}-\\x{11a89}\\x{11d46}", // Signs that belong to the next character.
    'x' to "\\p{M}\\u0e33\\u0eb3\\uff9e\\uff9f\\x{1f3fb}-\\x{1f3ff}\\x{e0020}-\\x{e007f}", // Marks.
    'r' to "\\x{1f1e6}-\\x{1f1ff}", // Halves of flags.
    'l' to "\\u1100-\\u115f\\ua960-\\ua97c", 'v' to "\\u1160-\\u11a7\\ud7b0-\\ud7c6", // Hangul's letters
    't' to "\\u11a8-\\u11ff\\ud7cb-\\ud7fb", 'h' to "\\uac00-\\ud7a3", // and syllables.
    's' to "\\p{S}\\p{Cn}\\u203c\\u2049\\u2139\\u3030\\u303d", // Symbols, and what may be newer emoji.
    'c' to "\\p{Lo}", 'n' to "\\p{Cc}\\p{Cf}\\p{Zl}\\p{Zp}", // Letters without case, and controls.
).map { (name, members) -> name to Regex("[$members]") }

/** The last character of each match is joined to the next. */
private val JOINING_RULES = listOf(
    "R(?=N)|[^nRN](?=[xkzj])|p(?=[^nRN])|z(?=s)|l(?=[lvh])|[hv](?=[vt])|t(?=t)", "k[xz]*(?=c)",
).map(String::toPattern)

/** The offsets at which a text can be cut. A regex's `\X` would depend on the phone's version of Unicode. */
private fun graphemeEdges(text: String): TreeSet<Int> {
    val characters = charactersOf(text)
    val classOf = characters.toSet().associateWith { own -> CLASSES.find { it.second.matches(own) }?.first ?: '.' }
    // The first half of a flag belongs to the next character, as a sign of the class p does.
    val classes = characters.map(classOf::getValue).joinToString("").replace("rr", "pr")
    val offsets = characters.runningFold(0) { offset, character -> offset + character.length }
    val edges = TreeSet(offsets)
    for (matcher in JOINING_RULES.map { it.matcher(classes) }) while (matcher.find()) edges -= offsets[matcher.end()]
    return edges
}

private fun charactersOf(text: String) = text.codePoints().toArray().map { String(Character.toChars(it)) }

/** The tokens without their spaces, widened to whole graphemes. One that shows nothing is empty. */
private fun visibleParts(text: String, tokens: List<Token>): List<Token> {
    val edges = graphemeEdges(text)
    return tokens.map { token ->
        val ink = (token.start until token.end).filterNot { SPACES.matches(text[it].toString()) }
        if (ink.isEmpty()) token.copy(end = token.start)
        else token.copy(start = edges.floor(ink.first())!!, end = edges.ceiling(ink.last() + 1)!!)
    }
}

private class Word(val firstToken: Int, val start: Int, var end: Int)

private fun findWords(text: String, tokens: List<Token>, byToken: Boolean): List<Word> {
    val words = mutableListOf<Word>()
    var isNewWord = true // Whether the tokenizer has begun a word since the last of `words` began.
    var endsAlone = false
    for ((index, token) in visibleParts(text, tokens).withIndex()) {
        isNewWord = isNewWord || token.beginsWord
        val own = charactersOf(text.substring(token.start, token.end)).ifEmpty { null } ?: continue
        val isApart = byToken || isNewWord || endsAlone || STANDS_ALONE.matches(own[0]) || own.last() == "\u20e3"
        if (words.isEmpty() || (isApart && token.start >= words.last().end)) {
            words += Word(index, token.start, token.end)
            isNewWord = false
        }
        words.last().end = maxOf(words.last().end, token.end)
        endsAlone = STANDS_ALONE.matches(own.findLast { !ATTACHED.matches(it) } ?: own[0])
    }
    return words
}

private fun findEntities(
    text: String, tokens: List<Token>, windows: List<Window>, settings: Settings, intent: Int?,
): List<Span> {
    val tags = requireNotNull(settings.tags) { TOO_OLD }
    val types = intent?.let { settings.slotsOfIntents[settings.labels[it]] } ?: settings.entityTypes
    val isAllowed = tags.map { it.type < 0 || settings.entityTypes[it.type] in types }
    val words = findWords(text, tokens, settings.options.opt("tag_unit") == "token")
    var owner = 0
    val logits = words.map { word ->
        while (owner < windows.lastIndex && windows[owner + 1].ownedFrom <= word.firstToken) owner++
        val row = (word.firstToken + windows[owner].shift) * tags.size
        DoubleArray(tags.size) { if (isAllowed[it]) windows[owner].outputs.getValue("logits")[row + it] else -1e9 }
    }
    val isSequence = settings.options.opt("decoding") == "sequence"
    val path = if (isSequence) bestPath(logits, tags) else logits.map { it.argmax() }

    val entities = mutableListOf<MutableList<Int>>() // The words of each.
    for ((word, tag) in path.map(tags::get).withIndex()) {
        val previous = path.getOrNull(word - 1)?.let(tags::get)
        val continues = tag.role in "IE" && previous != null && previous.role in "BI" && previous.type == tag.type
        if (continues) entities.last() += word else if (tag.role != "O") entities += mutableListOf(word)
    }
    return entities.map { run ->
        val score = run.map { logits[it].softmax()[path[it]] }.average()
        Span(words[run.first()].start, words[run.last()].end, tags[path[run.first()]].type, score)
    }
}

/** The valid sequence of tags with the highest sum of logits, by Viterbi's algorithm. */
private fun bestPath(logits: List<DoubleArray>, tags: List<Tag>): List<Int> {
    if (logits.isEmpty()) return emptyList()
    val predecessors = tags.map { tag -> tags.indices.filter { tag.mayFollow(tags[it]) } }
    var totals = DoubleArray(tags.size) { if (tags[it].needsOpen) Double.NEGATIVE_INFINITY else logits[0][it] }
    val choices = logits.drop(1).map { row ->
        val chosen = IntArray(tags.size) { tag -> predecessors[tag].maxBy { totals[it] } }
        totals = DoubleArray(tags.size) { row[it] + totals[chosen[it]] }
        chosen
    }
    val last = tags.indices.filterNot { tags[it].staysOpen }.maxBy { totals[it] }
    return choices.asReversed().runningFold(last) { next, chosen -> chosen[next] }.asReversed()
}

/** The span with the highest sum of logits in any window. It is empty if there is no answer. */
private fun findAnswer(text: String, tokens: List<Token>, windows: List<Window>, settings: Settings): Span {
    val parts = visibleParts(text, tokens)
    val longest = settings.options.getInt("max_answer_length")
    var best = Span(0, 0, 0, 1.0) to Double.NEGATIVE_INFINITY
    var none = Span(0, 0, 0, 1.0) to Double.POSITIVE_INFINITY
    for (window in windows) {
        val inside = parts.slice(window.tokens)
        // The window's first position stands for "no answer", and is put after the tokens' own.
        val positions = window.tokens.map { it + window.shift } + 0
        val (starts, ends) = listOf("start_logits", "end_logits")
            .map { window.outputs.getValue(it).sliceArray(positions) }
        val (startChances, endChances) = starts.softmax() to ends.softmax()
        // Most windows lack the answer, so "no answer" is scored where it is least likely.
        if (starts.last() + ends.last() < none.second) {
            none = Span(0, 0, 0, startChances.last() * endChances.last()) to starts.last() + ends.last()
        }
        val visible = inside.indices.filter { inside[it].start < inside[it].end }
        for (first in visible) {
            for (last in visible.filter { it - first in 0 until longest }) {
                val total = starts[first] + ends[last]
                if (total > best.second) {
                    val score = startChances[first] * endChances[last]
                    best = Span(inside[first].start, inside[last].end, 0, score) to total
                }
            }
        }
    }
    return if (settings.options.optBoolean("allow_no_answer") && none.second > best.second) none.first else best.first
}

private fun DoubleArray.argmax() = indices.maxBy { this[it] }

private fun DoubleArray.softmax(): DoubleArray {
    val highest = max()
    val total = sumOf { exp(it - highest) }
    return DoubleArray(size) { exp(this[it] - highest) / total }
}
