// Makes the calls in the cases.json of a folder, and prints a line of JSON for each.
import bertblocks.Answer
import bertblocks.Classification
import bertblocks.Entity
import bertblocks.TextModel
import java.io.File
import org.json.JSONArray
import org.json.JSONObject
import org.tensorflow.lite.recordingPath

/** As much of Android's `Context` as the manual's code uses. */
class Context(private val folder: String) {
    val assets = this

    fun open(name: String) = File(folder, name).also { recordingPath = "$it.zip" }.inputStream()
}

fun main(arguments: Array<String>) {
    val context = Context(arguments[0])
    val cases = JSONArray(File(arguments[0], "cases.json").readText())
    val models = mutableMapOf<String, TextModel>()
    for (case in List(cases.length(), cases::getJSONObject)) {
        val outcome = try {
            val file = case.getString("file")
            val model = models.getOrPut(file) { TextModel(context.open(file).readBytes()) }
            if (case.getJSONObject("options").has("closed")) repeat(2) { model.close().also { models -= file } }
            "result" to call(model, case)
        } catch (error: IllegalArgumentException) {
            "error" to error.message
        } catch (error: IllegalStateException) {
            "error" to error.message
        }
        println(json(mapOf(outcome)))
    }
    if ("manual" in arguments) manual(context)
}

fun call(model: TextModel, case: JSONObject): Any {
    val text = case.getJSONArray("texts").getString(0)
    val pair = case.getJSONArray("texts").opt(1) as String?
    val options = case.getJSONObject("options")
    if (model.task == "multi_label") {
        return model.classifyMultiLabel(text, pair, options.optDouble("threshold", 0.5))
            .run { mapOf("labels" to labels, "scores" to scores) }
    }
    return when (case.getString("method")) {
        "classify" -> fields(model.classify(text, pair))
        "parse" -> model.parse(text).let { fields(it) + ("entities" to it.entities) }
        "tag" -> model.tag(text)
        "answer" -> model.answer(text, pair!!)
        "embed" -> model.embed(text, options.opt("promptName") as String?).toList()
        else -> model.predict(text, pair).mapValues { it.value.toList() }
    }
}

fun fields(result: Classification) = with(result) {
    mapOf("label" to label, "score" to score, "scores" to scores, "familiarity" to familiarity, "accepted" to accepted)
}

/** Escapes every character, so that lone surrogates reach the test as they are. */
fun json(item: Any?): String = when (item) {
    is Entity -> with(item) {
        json(mapOf("text" to text, "label" to label, "start" to start, "end" to end, "score" to score, "value" to value))
    }
    is Answer -> with(item) { json(mapOf("text" to text, "start" to start, "end" to end, "score" to score)) }
    is String -> item.asIterable().joinToString("", "\"", "\"") { "\\u" + it.code.toString(16).padStart(4, '0') }
    is List<*> -> item.joinToString(",", "[", "]", transform = ::json)
    is Map<*, *> -> item.entries.joinToString(",", "{", "}") { "${json(it.key)}:${json(it.value)}" }
    else -> item.toString()
}
